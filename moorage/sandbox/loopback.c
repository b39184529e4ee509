/*
 * Slurm listens on whatever address the host's name resolves to. Where that is not 127.0.0.1,
 * the sandbox preloads this into Slurm's programs, so that they stay on loopback.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int gethostname(char *name, size_t size)
{
	snprintf(name, size, "localhost");
	return 0;
}

/* slurmd hands it on to slurmstepd. Jobs must not inherit it from srun or salloc. */
__attribute__((constructor)) static void keep_from_jobs(void)
{
	if (strcmp(program_invocation_short_name, "slurmd"))
		unsetenv("LD_PRELOAD");
}
