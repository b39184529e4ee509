/* Finds the user's image, and asks the node daemon for a local copy (daemons/node/images/). */
#include "launcher.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The daemon speaks at least once a second while a copy makes progress. */
#define SILENCE_MS 10000

/* From the SIF header, which is little-endian. */
#define SIF_MAGIC_AT 32
#define SIF_DATA_AT 112
#define SIF_HEADER_BYTES 128

static uint64_t number_at(const unsigned char *bytes)
{
	uint64_t number = 0;

	for (int i = 7; i >= 0; i--)
		number = number << 8 | bytes[i];
	return number;
}

static void check_file(int fd, const struct stat *file)
{
	unsigned char header[SIF_HEADER_BYTES];
	ssize_t count = pread(fd, header, sizeof(header), 0);
	uint64_t whole;

	if (count < 0)
		fail("cannot read it: %s", strerror(errno));
	if (count == sizeof(header) && !memcmp(header, "hsqs", 4))
		return;
	if (count != sizeof(header) || memcmp(header + SIF_MAGIC_AT, "SIF_MAGIC", 9))
		fail("not a SIF or SquashFS image; `apptainer build` makes one");
	whole = number_at(header + SIF_DATA_AT) + number_at(header + SIF_DATA_AT + 8);
	if (whole > (uint64_t)file->st_size)
		fail("the image is cut short, at %lld of %llu bytes; copy or build it again",
		     (long long)file->st_size, (unsigned long long)whole);
}

/* An absolute path, so that the runtime never takes it for an option or an address. */
char *checked_image(void)
{
	char *path = order.image;
	struct stat file;
	int fd;

	if (strstr(path, "://"))
		fail("not a file; fetch it first, with `apptainer pull`");
	/* No shell expands the tilde in --sif=~/a.sif. */
	if (!strncmp(path, "~/", 2) && getenv("HOME"))
		path = text("%s%s", getenv("HOME"), path + 1);
	else if (path[0] != '/')
		path = text("%s/%s", order.workdir, path);
	fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	if (fd < 0 || fstat(fd, &file))
		fail("cannot open %s on node %s: %s", path,
		     getenv("SLURMD_NODENAME") ? getenv("SLURMD_NODENAME") : "?", strerror(errno));
	if (S_ISREG(file.st_mode))
		check_file(fd, &file);
	else if (faccessat(fd, ".singularity.d", F_OK, 0))
		fail("neither an image nor a folder from `apptainer build --sandbox`");
	close(fd);
	return path;
}

/* Staging is an optimisation: on any trouble the image runs where it lies. */
char *staged_image(char *image)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	struct pollfd daemon = {.events = POLLIN};
	char answer[PATH_MAX], *request, *staged = image;
	struct stat file;
	ssize_t size;

	if (!order.run_dir || stat(image, &file) || !S_ISREG(file.st_mode) ||
	    snprintf(address.sun_path, sizeof(address.sun_path), "%s/images.sock", order.run_dir) >=
		    (int)sizeof(address.sun_path))
		return image;
	/* The daemon may see another file at this path, if the job has mounts of its own. */
	request = text("1 %lld %lld %s", (long long)file.st_size,
		       file.st_mtim.tv_sec * 1000000000LL + file.st_mtim.tv_nsec, image);
	daemon.fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (!connect(daemon.fd, (struct sockaddr *)&address, sizeof(address)) &&
	    send(daemon.fd, request, strlen(request), MSG_NOSIGNAL) > 0) {
		while (poll(&daemon, 1, SILENCE_MS) > 0) {
			if ((size = recv(daemon.fd, answer, sizeof(answer) - 1, 0)) <= 0)
				break;
			answer[size] = '\0';
			/* Left open, which keeps it in the cache until the runtime has it. */
			if (answer[0] == '/' && open(answer, O_RDONLY | O_CLOEXEC) >= 0)
				staged = text("%s", answer);
		}
	}
	close(daemon.fd);
	return staged;
}
