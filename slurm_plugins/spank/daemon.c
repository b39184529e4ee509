/* Talks to the node daemon, as moorage/protocol/job.py lays down, and never waits long for it. */
#include "moorage.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* The most that a hung daemon can delay a step's start. */
#define ANSWER_MS 500

/* A connection on which Hello has been sent, or -1. */
int greet_daemon(const char path[SOCKET_PATH_BYTES], const char *role)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	char hello[80];
	int size = snprintf(hello, sizeof(hello),
			    "{\"type\":\"hello\",\"version\":1,\"role\":\"%s\"}", role);

	if (fd < 0)
		return -1;
	memcpy(address.sun_path, path, sizeof(address.sun_path));
	if (connect(fd, (struct sockaddr *)&address, sizeof(address)) ||
	    send(fd, hello, size, MSG_NOSIGNAL) != size) {
		close(fd);
		return -1;
	}
	return fd;
}

/* Has the daemon read the step's record before its tasks start. */
void announce_step(const struct step *step)
{
	struct pollfd answer = {.fd = greet_daemon(step->socket, "plugin"), .events = POLLIN};

	if (answer.fd >= 0) {
		poll(&answer, 1, ANSWER_MS);
		close(answer.fd);
	}
}
