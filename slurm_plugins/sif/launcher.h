/* What the parts of moorage-sif share. It runs as the job's user, and knows nothing of Slurm's. */
#ifndef MOORAGE_SIF_LAUNCHER_H
#define MOORAGE_SIF_LAUNCHER_H

#define _GNU_SOURCE
#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#include "contract.h"

/* What the plugin asked for. NULL where it said nothing. */
struct order {
	char *program, *image, *bind, *script, *runtime, *setuid, *run_dir, *stepd;
	char *workdir;
};

/* The keeper's answer to a task: a process in the container, or why there is none. */
struct opening {
	pid_t keeper, holder;
	char fault[2048];
};

/* main.c */
extern struct order order;
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
char *text(const char *format, ...) __attribute__((format(printf, 1, 2)));
char *read_whole(const char *path, size_t *size);

/* image.c */
char *checked_image(void);
char *staged_image(char *image);

/* script.c */
void remove_guard(const char *script);

/* runtime.c */
char **runtime_command(char *image, char **command);

/* keeper.c */
struct opening open_container(char *image);

/* deaf.c */
void ignore_job_signals(void);

/* enter.c */
void enter_container(const struct opening *opening);

#endif
