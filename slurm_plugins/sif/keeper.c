/*
 * The keeper holds one container open for a step's tasks on a node. The first task starts it. It
 * has the runtime run a shell that only waits, the holder, and lets go when all tasks have ended.
 */
#include "launcher.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* The plugin wakes the keeper when the last task ends, so this is only a fallback. */
#define LOOK_MS 1000
#define RETRY_US 10000
#define RETRIES 6000

static pid_t *tasks;
static size_t task_count;

static pid_t own_peer(int fd)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == getuid() ? peer.pid : 0;
}

/* Slurm waits for a task's output to close, and MPI for its sockets. */
static void keep_only(int first, int second)
{
	int nothing = open("/dev/null", O_RDWR);
	DIR *listing = opendir("/proc/self/fd");

	for (struct dirent *entry; listing && (entry = readdir(listing));) {
		int fd = atoi(entry->d_name);

		if (fd <= STDERR_FILENO)
			dup2(nothing, fd);
		else if (fd != first && fd != second && fd != nothing && fd != dirfd(listing))
			close(fd);
	}
	if (listing)
		closedir(listing);
	close(nothing);
}

/* The kernel names the writer, which is right even if the holder counts pids differently. */
static pid_t await_holder(int line)
{
	char word[256], control[CMSG_SPACE(sizeof(struct ucred))];
	struct iovec part = {word, sizeof(word)};

	for (;;) {
		struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = control,
					 .msg_controllen = sizeof(control)};
		ssize_t size = recvmsg(line, &message, 0);

		if (size <= 0)
			return 0;
		/* The image's environment scripts may print too. */
		if (memchr(word, '\6', size) && CMSG_FIRSTHDR(&message))
			return ((struct ucred *)CMSG_DATA(CMSG_FIRSTHDR(&message)))->pid;
	}
}

static void copy_complaint(int log, char *fault, size_t room)
{
	off_t end = lseek(log, 0, SEEK_END), from = end >= (off_t)room ? end - room + 1 : 0;
	ssize_t size = pread(log, fault, room - 1, from);

	while (size > 0 && fault[size - 1] == '\n')
		size--;
	fault[size > 0 ? size : 0] = '\0';
	for (char *c = fault; (c = strchr(c, '\n'));)
		*c = ' ';
}

/* Returns the line to the holder, which ends when that closes. */
static int start_runtime(char **command, struct opening *opening)
{
	int line[2], log = memfd_create("runtime", MFD_CLOEXEC), yes = 1;
	pid_t runtime;

	if (log < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, line) ||
	    setsockopt(line[0], SOL_SOCKET, SO_PASSCRED, &yes, sizeof(yes)) || (runtime = fork()) < 0) {
		snprintf(opening->fault, sizeof(opening->fault), "%s", strerror(errno));
		return -1;
	}
	if (runtime == 0) {
		dup2(line[1], STDIN_FILENO);
		dup2(line[1], STDOUT_FILENO);
		dup2(log, STDERR_FILENO);
		execv(command[0], command);
		perror(command[0]);
		_exit(EXIT_NO_CONTAINER);
	}
	close(line[1]);
	if (!(opening->holder = await_holder(line[0])))
		copy_complaint(log, opening->fault, sizeof(opening->fault));
	return line[0];
}

static void admit(int fd, pid_t task, const struct opening *opening)
{
	if (task && (tasks = realloc(tasks, (task_count + 1) * sizeof(*tasks)))) {
		tasks[task_count++] = task;
		send(fd, opening, sizeof(*opening), MSG_NOSIGNAL);
	}
	close(fd);
}

static bool has_tasks(void)
{
	for (size_t i = 0; tasks && i < task_count;)
		if (kill(tasks[i], 0))
			tasks[i] = tasks[--task_count];
		else
			i++;
	return tasks && task_count;
}

static _Noreturn void keep(char *image, int listener, int first)
{
	char *holder[] = {"/bin/sh", "-c", "echo '\6'; while read line; do :; done", NULL};
	char **command = runtime_command(image, holder);
	struct opening opening = {.keeper = getpid()};
	struct pollfd door = {.fd = listener, .events = POLLIN};
	int line;

	ignore_job_signals();
	/* Or the runtime would read the terminal of an `srun --pty`. */
	setpgid(0, 0);
	keep_only(listener, first);
	line = start_runtime(command, &opening);
	admit(first, own_peer(first), &opening);
	for (;;) {
		bool knocked = poll(&door, 1, LOOK_MS) > 0;
		int fd;

		/* One that knocks too late finds the door gone, and starts another keeper. */
		if (!has_tasks())
			break;
		if (knocked && (fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0)
			admit(fd, own_peer(fd), &opening);
	}
	close(line);
	while (wait(NULL) > 0)
		;
	_exit(0);
}

static int start_keeper(char *image, int listener)
{
	int line[2];
	pid_t middle;

	image = staged_image(image);
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, line) || (middle = fork()) < 0)
		fail("cannot start the container: %s", strerror(errno));
	/* Two forks, so that the task has no child that it did not start. */
	if (middle == 0) {
		close(line[0]);
		if (fork() == 0)
			keep(image, listener, line[1]);
		_exit(0);
	}
	waitpid(middle, NULL, 0);
	close(line[1]);
	return line[0];
}

struct opening open_container(char *image)
{
	struct sockaddr_un address;
	socklen_t size = keeper_address(&address, atol(order.stepd));
	struct opening opening;

	for (int tries = 0; tries < RETRIES; tries++, usleep(RETRY_US)) {
		int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), line = fd;
		bool first = !bind(fd, (struct sockaddr *)&address, size) && !listen(fd, SOMAXCONN);
		bool joined = !first && !connect(fd, (struct sockaddr *)&address, size) && own_peer(fd);
		ssize_t got;

		/* Anyone can take such a name. A task that finds a stranger there goes alone. */
		if (!joined && !first && errno == ECONNREFUSED && tries < 100) {
			close(fd);
			continue;
		}
		if (!joined) {
			line = start_keeper(image, first ? fd : -1);
			close(fd);
		}
		got = recv(line, &opening, sizeof(opening), 0);
		close(line);
		if (got == sizeof(opening) && opening.holder)
			return opening;
		if (got == sizeof(opening))
			fail("the runtime could not start it: %s", opening.fault);
		if (!joined)
			break;
	}
	fail("the container did not start");
}
