/*
 * Records a step in its job's folder, where the node daemon reads it. Files, not messages, so
 * that a daemon that starts later still learns of the job. One JSON object a line.
 */
#include "moorage.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int record_fd = -1;

/*
 * S_SLURM_RESTART_COUNT is always 0, and the batch step's SLURM_RESTART_COUNT is set only as its
 * task starts. So a checkpointing job asks the controller, once. Its steps inherit the answer.
 */
static bool count_restarts(spank_t spank, struct step *step)
{
	job_info_msg_t *jobs;
	char text[16];

	if (!step->batch || !checkpoints()) {
		if (!spank_getenv(spank, "SLURM_RESTART_COUNT", text, sizeof(text)))
			step->restarts = (uint16_t)strtoul(text, NULL, 10);
		return true;
	}
	if (slurm_load_job(&jobs, step->job, SHOW_ALL))
		return false;
	for (uint32_t i = 0; i < jobs->record_count; i++)
		if (jobs->job_array[i].job_id == step->job)
			step->restarts = jobs->job_array[i].restart_cnt;
	slurm_free_job_info_msg(jobs);
	/* A job submitted from a restarted one would otherwise keep that one's count. */
	if (step->restarts == 0)
		spank_unsetenv(spank, "SLURM_RESTART_COUNT");
	return true;
}

bool locate_run_dir(const char *run_dir, char base[PATH_MAX])
{
	/* From slurmd's own environment, never the job's: root writes under this path. */
	const char *node = getenv("SLURMD_NODENAME");
	const char *marker = run_dir ? strstr(run_dir, "%n") : NULL;

	if (!marker)
		return run_dir && snprintf(base, PATH_MAX, "%s", run_dir) < PATH_MAX;
	return node && snprintf(base, PATH_MAX, "%.*s%s%s", (int)(marker - run_dir), run_dir, node,
				marker + 2) < PATH_MAX;
}

bool locate_step(spank_t spank, const char *run_dir, struct step *step)
{
	char base[PATH_MAX];

	if (!locate_run_dir(run_dir, base) || spank_get_item(spank, S_JOB_ID, &step->job) ||
	    spank_get_item(spank, S_JOB_STEPID, &step->id) || step->id == SLURM_EXTERN_CONT)
		return false;
	step->batch = step->id == SLURM_BATCH_SCRIPT;
	if (!count_restarts(spank, step))
		return false;
	return FITS(step->socket, "%s/node.sock", base) &&
	       FITS(step->folder, "%s/jobs/%u.%u", base, step->job, step->restarts);
}

bool path_in_folder(const struct step *step, const char *name, char path[PATH_MAX])
{
	return snprintf(path, PATH_MAX, "%s/%s", step->folder, name) < PATH_MAX;
}

static bool record_path(const struct step *step, char path[PATH_MAX])
{
	char name[32];

	snprintf(name, sizeof(name), "step.%u", step->id);
	return path_in_folder(step, name, path);
}

/* A file that the user can touch. It is a socket's inode, so that it cannot be filled. */
static bool make_stamp(const struct step *step, const char *name, uid_t uid, gid_t gid)
{
	const struct timespec never[2] = {{0, 0}, {0, 0}};
	char path[PATH_MAX];

	if (!path_in_folder(step, name, path))
		return false;
	if (mknod(path, S_IFSOCK | 0600, 0))
		return errno == EEXIST;
	return !utimensat(AT_FDCWD, path, never, AT_SYMLINK_NOFOLLOW) && !lchown(path, uid, gid);
}

/* job_submit.lua does not see the flags of a step, so nothing has checked this one yet. */
static const char *plain_signal(void)
{
	const char *name = flags[CKPT_SIGNAL];

	for (const char *c = name; c && *c; c++)
		if (c - name > 16 || !(isalnum((unsigned char)*c) || *c == ':'))
			return "";
	return name ? name : "";
}

bool make_folder(const char *path, mode_t mode)
{
	return mkdir(path, mode) ? errno == EEXIST : !chmod(path, mode);
}

/* The daemon may not have run since the node booted. */
static bool make_folders(const struct step *step)
{
	char jobs[PATH_MAX], run[PATH_MAX];

	*strrchr(strcpy(jobs, step->folder), '/') = '\0';
	*strrchr(strcpy(run, jobs), '/') = '\0';
	return make_folder(run, 0755) && make_folder(jobs, 0711) && make_folder(step->folder, 0711);
}

void record_step(spank_t spank, struct step *step)
{
	char path[PATH_MAX];
	uid_t uid;
	gid_t gid;

	if (spank_get_item(spank, S_JOB_UID, &uid) || spank_get_item(spank, S_JOB_GID, &gid) ||
	    !record_path(step, path) || !make_folders(step) || !make_stamp(step, "saved", uid, gid) ||
	    !make_stamp(step, "finished", uid, gid))
		return;
	record_fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0600);
	step->recorded = record_fd >= 0;
	if (step->recorded)
		dprintf(record_fd,
			"{\"type\":\"step\",\"version\":1,\"uid\":%u,\"pid\":%d,\"signal\":\"%s\"}\n",
			uid, getpid(), plain_signal());
}

void record_task(spank_t spank, const struct step *step)
{
	static uint32_t forked;
	uint32_t tasks = 0;
	pid_t pid;

	if (!spank_get_item(spank, S_TASK_PID, &pid))
		dprintf(record_fd, "{\"type\":\"task\",\"pid\":%d}\n", pid);
	spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks);
	if (++forked == tasks)
		announce_step(step);
}

void record_exit(spank_t spank)
{
	int status;
	pid_t pid;

	if (!spank_get_item(spank, S_TASK_PID, &pid) &&
	    !spank_get_item(spank, S_TASK_EXIT_STATUS, &status))
		dprintf(record_fd, "{\"type\":\"exit\",\"pid\":%d,\"status\":%d}\n", pid, status);
}

void remove_record(const struct step *step)
{
	char path[PATH_MAX];

	if (record_path(step, path))
		unlink(path);
}
