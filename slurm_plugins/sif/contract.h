/* What the SPANK plugin and moorage-sif, the program that it puts in a task's place, agree on. */
#ifndef MOORAGE_SIF_CONTRACT_H
#define MOORAGE_SIF_CONTRACT_H

#include <stddef.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#define LAUNCHER "moorage-sif"

/* Slurm's argv cannot grow, so the launcher takes the place of argv[0] and is told all else. */
#define ORDER "MOORAGE_SIF_"
#define ORDER_PROGRAM ORDER "PROGRAM"
#define ORDER_IMAGE ORDER "IMAGE"
#define ORDER_BIND ORDER "BIND"
#define ORDER_SCRIPT ORDER "SCRIPT"
#define ORDER_RUNTIME ORDER "RUNTIME"
#define ORDER_SETUID ORDER "SETUID"
#define ORDER_RUN_DIR ORDER "RUN_DIR"
#define ORDER_STEPD ORDER "STEPD"

/* As docker has it: the fault is the container's, not the program's. */
#define EXIT_NO_CONTAINER 125

/* Where the tasks under one slurmstepd find the keeper of their container. */
static inline socklen_t keeper_address(struct sockaddr_un *address, long stepd)
{
	*address = (struct sockaddr_un){.sun_family = AF_UNIX};
	return offsetof(struct sockaddr_un, sun_path) + 1 +
	       snprintf(address->sun_path + 1, sizeof(address->sun_path) - 1, LAUNCHER "/%ld", stepd);
}

#endif
