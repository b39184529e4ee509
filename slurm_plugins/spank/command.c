/*
 * Runs --ckpt-command. A process forked from the job's first task waits for the notice, so the
 * command has the job's user, limits, environment and log, and root never runs it.
 */
#include "moorage.h"

#include <dirent.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define IDLE_POLL_MS 500
#define BUSY_POLL_MS 20
/* How long a command may go on after the task that it served has ended. */
#define GRACE_S 5

static bool claimed;

/* The batch step runs the command. Without one, each step does. */
void claim_command(spank_t spank, const struct step *step)
{
	const char *command = flags[CKPT_COMMAND];

	claimed = command && step->recorded && !inherited(spank, "MOORAGE_FLAG_COMMAND", command);
	if (claimed && step->batch)
		spank_setenv(spank, "MOORAGE_FLAG_COMMAND", command, 1);
}

static void handle_signals(void (*handler)(int))
{
	const int meant_for_the_job[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM};

	for (size_t i = 0; i < sizeof(meant_for_the_job) / sizeof(int); i++)
		signal(meant_for_the_job[i], handler);
}

static pid_t start_command(char **environment)
{
	pid_t pid = fork();

	if (pid == 0) {
		setpgid(0, 0);
		handle_signals(SIG_DFL);
		if (flags[SIF])
			shell_in_image(flags[CKPT_COMMAND], environment);
		else
			execle("/bin/sh", "sh", "-c", flags[CKPT_COMMAND], (char *)NULL, environment);
		_exit(127);
	}
	return pid;
}

static void report_status(int fd, int status)
{
	char message[64];
	int size = snprintf(message, sizeof(message), "{\"type\":\"command-ended\",\"status\":%d}",
			    WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));

	send(fd, message, size, MSG_NOSIGNAL);
}

static void serve(const struct step *step, pid_t task, char **environment)
{
	struct pollfd daemon = {.fd = -1, .events = POLLIN};
	time_t task_seen = time(NULL);
	pid_t command = 0;
	char packet[2048];
	int status;

	for (;;) {
		if (!kill(task, 0))
			task_seen = time(NULL);
		else if (command <= 0 || time(NULL) - task_seen > GRACE_S)
			break;
		if (command > 0 && waitpid(command, &status, WNOHANG) == command) {
			report_status(daemon.fd, status);
			command = 0;
		}
		if (daemon.fd < 0)
			daemon.fd = greet_daemon(step->socket, "command");
		if (poll(&daemon, 1, command > 0 ? BUSY_POLL_MS : IDLE_POLL_MS) <= 0)
			continue;
		ssize_t size = recv(daemon.fd, packet, sizeof(packet) - 1, 0);

		if (size <= 0) {
			close(daemon.fd);
			daemon.fd = -1;
			poll(NULL, 0, IDLE_POLL_MS);
			continue;
		}
		packet[size] = '\0';
		if (command <= 0 && strstr(packet, "\"type\":\"notice\""))
			command = start_command(environment);
	}
	if (command > 0)
		kill(-command, SIGKILL);
}

/* Lists them, because the limit on descriptors may be a billion. */
static void close_descriptors(void)
{
	DIR *listing = opendir("/proc/self/fd");
	struct dirent *entry;

	if (!listing)
		_exit(1);
	while ((entry = readdir(listing))) {
		int fd = atoi(entry->d_name);

		if (fd > STDERR_FILENO && fd != dirfd(listing))
			close(fd);
	}
	closedir(listing);
}

void start_command_runner(spank_t spank, const struct step *step)
{
	pid_t task = getpid(), middle;
	char **environment;
	uint32_t rank;

	if (!claimed || spank_get_item(spank, S_TASK_GLOBAL_ID, &rank) || rank != 0 ||
	    spank_get_item(spank, S_JOB_ENV, &environment))
		return;
	/* Two forks, so that the task has no child that it did not start. */
	if ((middle = fork()) != 0) {
		if (middle > 0)
			waitpid(middle, NULL, 0);
		return;
	}
	if (fork() == 0) {
		/* This is a copy of slurmstepd, whose memory and descriptors are not the user's. */
		prctl(PR_SET_DUMPABLE, 0);
		prctl(PR_SET_NAME, "ckpt-command");
		close_descriptors();
		if (!freopen("/dev/null", "r", stdin))
			_exit(1);
		handle_signals(SIG_IGN);
		signal(SIGTERM, SIG_DFL);
		serve(step, task, environment);
	}
	_exit(0);
}
