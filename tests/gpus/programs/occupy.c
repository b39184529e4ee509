/* occupy NAME MIB: holds that much of its job's stand-in GPU, until the file `stop` exists. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **words)
{
	struct flock lock = {.l_type = F_WRLCK};
	char path[4096];
	int fd;

	snprintf(path, sizeof(path), "%s/%s/%s/%s.process", getenv("STAND_IN_GPUS"),
		 getenv("SLURMD_NODENAME"), getenv("CUDA_VISIBLE_DEVICES"), words[1]);
	if ((fd = open(path, O_RDWR | O_CREAT | O_TRUNC, 0666)) < 0 ||
	    dprintf(fd, "%lld", atoll(words[2]) << 20) < 0 || fcntl(fd, F_SETLK, &lock))
		return perror(path), 1;
	dprintf(1, "occupying\n");
	while (access("stop", F_OK))
		usleep(50000);
	return 0;
}
