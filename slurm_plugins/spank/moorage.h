/* What the parts of the SPANK plugin share. docs/architecture.md describes the job folder. */
#ifndef MOORAGE_H
#define MOORAGE_H

#define _GNU_SOURCE
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

/* Other plugins share the process, so only Slurm's entry points are exported. */
#pragma GCC visibility push(hidden)

#define FITS(buffer, ...) ((size_t)snprintf(buffer, sizeof(buffer), __VA_ARGS__) < sizeof(buffer))
#define SOCKET_PATH_BYTES 108
#define FLAG_VARIABLE "SLURM_SPANK__SLURM_SPANK_OPTION_moorage_"
/* Slurm passes on only a flag's last value. Variables named so survive --export=NONE. */
#define ALL_BINDS "SLURM_MOORAGE_SIF_BIND"

enum flag {
	URGENT, CKPT_DIR, CKPT_SIGNAL, CKPT_COMMAND, CKPT_CONTINUE, SIF, SIF_BIND, MEM_TIER, MEM_INPUT,
	GPU_MEM, GPU_ROLE, FLAG_COUNT
};

/* NULL where the flag was not given. */
extern char *flags[FLAG_COUNT];
/* How many different images were given, beside one that the job passed on. */
extern int images_named;

/* The step that this slurmstepd runs. */
struct step {
	uint32_t job, id, restarts;
	bool batch;
	bool recorded;
	char socket[SOCKET_PATH_BYTES];
	char folder[PATH_MAX];
};

/* flags.c */
void register_flags(spank_t spank);
void recover_flags(spank_t spank);
bool checkpoints(void);
const char *plugin_argument(int count, char **arguments, const char *name);

/* submit.c */
void forget_outer_job(void);
bool is_step(void);
void recall_own_job(void);
void append_to_log(void);
void nudge_planner(const char *host, const char *port);

/* record.c */
bool locate_run_dir(const char *run_dir, char base[PATH_MAX]);
bool make_folder(const char *path, mode_t mode);
bool locate_step(spank_t spank, const char *run_dir, struct step *step);
bool path_in_folder(const struct step *step, const char *name, char path[PATH_MAX]);
void record_step(spank_t spank, struct step *step);
void record_task(spank_t spank, const struct step *step);
void record_exit(spank_t spank);
void remove_record(const struct step *step);

/* environment.c */
void export_environment(spank_t spank, const struct step *step);
bool inherited(spank_t spank, const char *variable, const char *value);

/* daemon.c */
int greet_daemon(const char path[SOCKET_PATH_BYTES], const char *role);
void announce_step(const struct step *step);

/* guard.c */
void guard_exit(const struct step *step);

/* command.c */
void claim_command(spank_t spank, const struct step *step);
void start_command_runner(spank_t spank, const struct step *step);

/* sif.c */
bool allow_image(void);
bool guard_step(spank_t spank);
void launch_in_image(spank_t spank, const char *run_dir, const char *runtime, const char *setuid);
void shell_in_image(const char *command, char **environment);
void await_container(spank_t spank);

/* tier.c */
bool allow_tier(void);
void record_tier(spank_t spank, const char *run_dir);
void export_tier(spank_t spank);
void allocate_by_tier(spank_t spank);
void summarise_tier(spank_t spank);
void remove_tier_record(void);

/* share.c */
bool allow_share(void);
void record_share(spank_t spank, const char *run_dir);
void export_share(spank_t spank);
void await_share(void);
void start_share_log(spank_t spank);
void end_share_log(spank_t spank);
void remove_share_record(void);

#pragma GCC visibility pop
#endif
