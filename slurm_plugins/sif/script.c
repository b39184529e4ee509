/*
 * job_submit.lua puts lines that fail the job in front of a --sif script, in case the node has no
 * plugin. This takes them off the node's copy, which is then the user's, byte for byte.
 */
#include "launcher.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define GUARD_START "#!/bin/sh\n# moorage: guard\n"
#define GUARD_END "\n# moorage: end of guard\n"

void remove_guard(const char *script)
{
	size_t size;
	char *whole = read_whole(script, &size), *own = strstr(whole, GUARD_END);
	struct stat file;
	int fd;

	if (strncmp(whole, GUARD_START, strlen(GUARD_START)) || !own)
		return;
	own += strlen(GUARD_END);
	size -= own - whole;
	/* In place, which needs no free space. */
	if (stat(script, &file) || chmod(script, file.st_mode | S_IWUSR) ||
	    (fd = open(script, O_WRONLY | O_CLOEXEC)) < 0 || write(fd, own, size) != (ssize_t)size ||
	    ftruncate(fd, size) || close(fd) || chmod(script, file.st_mode))
		fail("cannot prepare the script %s: %s", script, strerror(errno));
}
