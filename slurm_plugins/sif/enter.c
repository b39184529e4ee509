/* Moves this task into the holder's namespaces, root and environment. */
#include "launcher.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* The user namespace comes first, since it gives the right to enter the others. */
static const char *const NAMESPACES[] = {"user", "mnt", "ipc", "uts", "net"};
#define NAMESPACE_COUNT (sizeof(NAMESPACES) / sizeof(*NAMESPACES))

/* -1 if this process is in it already. */
static int open_namespace(pid_t holder, const char *name)
{
	char *path = text("/proc/%d/ns/%s", holder, name);
	struct stat ours, theirs;
	int fd;

	if (stat(text("/proc/self/ns/%s", name), &ours))
		return -1;
	if ((fd = open(path, O_RDONLY | O_CLOEXEC)) < 0 || fstat(fd, &theirs))
		fail("cannot enter the container: %s: %s", path, strerror(errno));
	if (ours.st_ino != theirs.st_ino)
		return fd;
	close(fd);
	return -1;
}

static char **environment_of(pid_t pid)
{
	size_t size, count = 0;
	char *block = read_whole(text("/proc/%d/environ", pid), &size);
	char **entries = calloc(size / 2 + 2, sizeof(*entries));

	if (!entries)
		fail("out of memory");
	for (char *entry = block; entry < block + size; entry += strlen(entry) + 1)
		if (strchr(entry, '=') && strncmp(entry, ORDER, strlen(ORDER)))
			entries[count++] = entry;
	return entries;
}

static bool has(char **entries, const char *entry, size_t length)
{
	for (; *entries; entries++)
		if (!strncmp(*entries, entry, length))
			return true;
	return false;
}

/* What a task needs to know its rank, its peers and its devices, even with APPTAINER_CLEANENV. */
static bool is_vital(const char *entry)
{
	static const char *const starts[] = {"SLURM", "PMI", "MOORAGE_", "CUDA_VISIBLE_DEVICES=",
					     "CUDA_MPS_", "ROCR_VISIBLE_DEVICES="};

	for (size_t i = 0; i < sizeof(starts) / sizeof(*starts); i++)
		if (!strncmp(entry, starts[i], strlen(starts[i])))
			return true;
	return false;
}

/* The runtime made the holder's from the first task's. Where this task differs, it stays so. */
static void adopt_environment(const struct opening *opening)
{
	char **own = environment_of(getpid()), **first = environment_of(opening->keeper);

	environ = environment_of(opening->holder);
	for (char **entry = first; *entry; entry++) {
		int name = strcspn(*entry, "=");

		if (!has(own, *entry, name + 1))
			unsetenv(text("%.*s", name, *entry));
	}
	for (char **entry = own; *entry; entry++)
		if (!has(first, *entry, strlen(*entry) + 1) && strncmp(*entry, "PATH=", 5) &&
		    strncmp(*entry, "LD_LIBRARY_PATH=", 16))
			putenv(*entry);
	for (char **entry = own; *entry; entry++)
		if (is_vital(*entry) && !has(environ, *entry, strcspn(*entry, "=") + 1))
			putenv(*entry);
	setenv("PWD", order.workdir, 1);
}

void enter_container(const struct opening *opening)
{
	int root = open(text("/proc/%d/root", opening->holder), O_PATH | O_CLOEXEC);
	int namespaces[NAMESPACE_COUNT];

	if (root < 0)
		fail("cannot enter the container: %s", strerror(errno));
	for (size_t i = 0; i < NAMESPACE_COUNT; i++)
		namespaces[i] = open_namespace(opening->holder, NAMESPACES[i]);
	if (namespaces[1] < 0)
		fail("the site's containers.runtime made no container");
	if (open_namespace(opening->holder, "pid") >= 0)
		fail("a task cannot have process ids of its own; unset APPTAINER_CONTAINALL, "
		     "APPTAINER_COMPAT and APPTAINER_UNSHARE_PID");
	adopt_environment(opening);
	for (size_t i = 0; i < NAMESPACE_COUNT; i++)
		if (namespaces[i] >= 0 && setns(namespaces[i], 0))
			fail("cannot enter the container's %s namespace: %s", NAMESPACES[i],
			     strerror(errno));
	if (fchdir(root) || chroot(".") || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
		fail("cannot enter the container: %s", strerror(errno));
	if (chdir(order.workdir))
		fail("the image has no working directory %s: %s", order.workdir, strerror(errno));
}
