/* What happens inside sbatch, salloc and srun. */
#include "moorage.h"

#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static const char *const JOB_VARIABLES[] = {
	FLAG_VARIABLE, "_SLURM_SPANK_OPTION_moorage_",
	"MOORAGE_SOCKET=", "MOORAGE_CKPT_DIR=", "MOORAGE_SAVED_FILE=", "MOORAGE_FINISHED_FILE=",
	"MOORAGE_NOTICE_FILE=", "MOORAGE_FLAG_", "MOORAGE_GPU_", ALL_BINDS "=", NULL,
};

bool is_step(void)
{
	return spank_context() == S_CTX_LOCAL && getenv("SLURM_JOB_ID");
}

static const char *find_variable(const char *prefix)
{
	for (char **entry = environ; entry && *entry; entry++)
		if (!strncmp(*entry, prefix, strlen(prefix)) && strchr(*entry, '='))
			return *entry;
	return NULL;
}

/* A step inherits its job's flags through the environment. A new job must not. */
void forget_outer_job(void)
{
	const char *entry;

	if (is_step() || !(find_variable(FLAG_VARIABLE) || find_variable("MOORAGE_FLAG_")))
		return;
	if (getenv("MOORAGE_FLAG_MPS")) {
		unsetenv("CUDA_MPS_PIPE_DIRECTORY");
		unsetenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT");
	}
	for (int i = 0; JOB_VARIABLES[i]; i++) {
		while ((entry = find_variable(JOB_VARIABLES[i]))) {
			char *name = strndup(entry, strcspn(entry, "="));
			int failed = !name || unsetenv(name);

			free(name);
			if (failed)
				return;
		}
	}
}

/* Snakemake clears all SLURM_ variables but the job's id before it calls srun. */
void recall_own_job(void)
{
	const char *directory = getenv("MOORAGE_FLAG_DIR");
	const char *restarts = getenv("MOORAGE_FLAG_RESTARTS");

	if (is_step() && directory)
		setenv(FLAG_VARIABLE "ckpt_dir", directory, 0);
	if (is_step() && restarts)
		setenv("SLURM_RESTART_COUNT", restarts, 0);
}

/*
 * Neither SPANK nor job_submit can set --open-mode, and SBATCH_OPEN_MODE is read before the
 * command line is. So this makes the calls that cli_filter plugins make, on sbatch's own options.
 */
void append_to_log(void)
{
	bool (*is_set)(void *, const char *) = dlsym(RTLD_DEFAULT, "slurm_option_isset");
	int (*set)(void *, const char *, const char *, bool) =
		dlsym(RTLD_DEFAULT, "slurm_option_set");
	void *options = dlsym(RTLD_DEFAULT, "opt");

	if (spank_context() != S_CTX_ALLOCATOR || !strstr(program_invocation_short_name, "sbatch"))
		return;
	if (!options || !is_set || !set)
		slurm_spank_log("moorage: add --open-mode=append, or a restart empties the job's log");
	else if (!is_set(options, "open-mode"))
		set(options, "open-mode", "append", false);
}

/* Best effort, and untrusted: it only makes the planner look sooner than its next poll. */
void nudge_planner(const char *host, const char *port)
{
	struct addrinfo hints = {.ai_socktype = SOCK_DGRAM}, *found;

	if (is_step() || !host || !port || getaddrinfo(host, port, &hints, &found))
		return;
	for (struct addrinfo *address = found; address; address = address->ai_next) {
		int fd = socket(address->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);

		if (fd < 0)
			continue;
		sendto(fd, "urgent", 6, MSG_DONTWAIT, address->ai_addr, address->ai_addrlen);
		close(fd);
	}
	freeaddrinfo(found);
}
