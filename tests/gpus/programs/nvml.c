/*
 * A stand-in for libnvidia-ml.so.1. $STAND_IN_GPUS/$SLURMD_NODENAME has a folder for each GPU:
 *   total        its memory, in bytes
 *   *.process    one for each process, which holds a lock on it: its bytes, or `rss` for as many as
 *                its anonymous pages. The lock gives its pid on the host, and ends with it.
 *   limits       if this exists, limits for cgroups are appended to it
 *   lost         if this exists, the GPU has fallen off the bus
 */
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, TOO_SMALL = 7, LOST = 15 };
typedef unsigned long long bytes;
struct memory { unsigned version; bytes total, reserved, free, used; };
struct process { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; };
struct limits { const char *cgroup; bytes soft, hard; };

static const char *path(long device, const char *name)
{
	static char text[4096];

	snprintf(text, sizeof(text), "%s/%s/%ld/%s", getenv("STAND_IN_GPUS"),
		 getenv("SLURMD_NODENAME"), device - 1, name);
	return text;
}

static bytes number_after(const char *name, const char *label)
{
	char text[8192] = "", *found;
	int fd = open(name, O_RDONLY | O_CLOEXEC);

	if (fd < 0 || read(fd, text, sizeof(text) - 1) < 0 || close(fd))
		return 0;
	return (found = strstr(text, label)) ? strtoull(found + strlen(label), NULL, 10) : 0;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int status) { return "a fault of the stand-in"; }

int nvmlDeviceGetCount_v2(unsigned *count)
{
	for (*count = 0; !access(path(*count + 1, "total"), F_OK);)
		++*count;
	return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device)
{
	*device = index + 1;
	return !access(path(*device, "lost"), F_OK) ? LOST : OK;
}

int nvmlDeviceGetName(long device, char *name, unsigned size)
{
	snprintf(name, size, "Stand-in");
	return OK;
}

int nvmlDeviceGetMemoryInfo_v2(long device, struct memory *memory)
{
	if (memory->version != (sizeof(*memory) | 2 << 24))
		return INVALID;
	memory->reserved = 64 << 20;
	memory->total = number_after(path(device, "total"), "") + memory->reserved;
	return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long device, unsigned *count, struct process *list)
{
	unsigned room = *count;
	glob_t found = {0};

	*count = 0;
	glob(path(device, "*.process"), 0, NULL, &found);
	for (size_t i = 0; i < found.gl_pathc; i++) {
		struct flock lock = {.l_type = F_WRLCK};
		int fd = open(found.gl_pathv[i], O_RDONLY | O_CLOEXEC);
		char said[32] = "", status[64];

		if (!fcntl(fd, F_GETLK, &lock) && lock.l_type != F_UNLCK && read(fd, said, 31) >= 0 &&
		    ++*count <= room) {
			snprintf(status, sizeof(status), "/proc/%d/status", lock.l_pid);
			list[*count - 1] = (struct process){lock.l_pid, strcmp(said, "rss") ?
				strtoull(said, NULL, 10) : number_after(status, "RssAnon:") << 10};
		}
		close(fd);
	}
	globfree(&found);
	return *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceSetMemoryLimits_v1(long device, struct limits *limits)
{
	int fd = open(path(device, "limits"), O_WRONLY | O_APPEND | O_CLOEXEC);

	if (fd < 0)
		return UNSUPPORTED;
	if (!access(limits->cgroup, F_OK))
		dprintf(fd, "%s %llu %llu\n", limits->cgroup, limits->soft, limits->hard);
	close(fd);
	return access(limits->cgroup, F_OK) ? INVALID : OK;
}

/* A file named `exclusive` puts the GPU in exclusive-process mode. */
int nvmlDeviceGetComputeMode(long device, int *mode)
{
	*mode = access(path(device, "exclusive"), F_OK) ? 0 : 3;
	return OK;
}
