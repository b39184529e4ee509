/*
 * The exit guard. A victim that exits after saving would count as COMPLETED: its afterok jobs
 * would start, and its script's next line would run. So its exit is held until it is requeued.
 *
 * The node daemon writes the mark, whose times run out by themselves:
 *     1 <steps> <catch until> <wait until> <requeue|cancel> <job>
 *     <a last line for the job's log, if any>
 * <steps> is `all`, or the ids of the steps that were asked to save, as in `,0,3,`.
 */
#include "moorage.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* A hand-over waits for this, and the file is in memory. */
#define POLL_US 10000

struct mark {
	char steps[512], action[8], job[32], farewell[1024];
	long long catch_until, wait_until;
};

static bool read_mark(const struct step *step, struct mark *mark)
{
	char path[PATH_MAX], line[640];
	FILE *file;
	bool whole;

	if (!path_in_folder(step, "mark", path) || !(file = fopen(path, "re")))
		return false;
	whole = fgets(line, sizeof(line), file) &&
		sscanf(line, "1 %511s %lld %lld %7s %31s", mark->steps, &mark->catch_until,
		       &mark->wait_until, mark->action, mark->job) == 5;
	if (!fgets(mark->farewell, sizeof(mark->farewell), file))
		mark->farewell[0] = '\0';
	fclose(file);
	return whole;
}

static bool holds(const struct step *step, const struct mark *mark)
{
	char path[PATH_MAX], own[16];
	struct stat stamp;

	if (path_in_folder(step, "finished", path) && !lstat(path, &stamp) && stamp.st_mtime)
		return false;
	snprintf(own, sizeof(own), ",%u,", step->id);
	return !strcmp(mark->steps, "all") || strstr(mark->steps, own);
}

static bool controller_is_away(int error)
{
	return (error >= SLURMCTLD_COMMUNICATIONS_CONNECTION_ERROR &&
		error <= SLURMCTLD_COMMUNICATIONS_SHUTDOWN_ERROR) ||
	       error == SLURM_PROTOCOL_SOCKET_IMPL_TIMEOUT || error == ESLURM_IN_STANDBY_MODE;
}

/*
 * Nobody else is going to stop the job. It cannot start again while this slurmstepd lives, and
 * JOB_RUNNING makes the requeue a no-op for a job that is already requeued or cancelled.
 */
static void stop_job(struct mark *mark)
{
	bool requeue = !strcmp(mark->action, "requeue");
	job_array_resp_msg_t *elements = NULL;

	while ((requeue ? slurm_requeue2(mark->job, JOB_RUNNING, &elements)
			: slurm_kill_job2(mark->job, SIGKILL, 0, NULL)) &&
	       controller_is_away(errno))
		sleep(1);
	if (elements)
		slurm_free_job_array_resp(elements);
}

void guard_exit(const struct step *step)
{
	static bool stopped;
	struct mark mark;

	if (stopped || !read_mark(step, &mark))
		return;
	for (bool caught = time(NULL) < mark.catch_until; caught && holds(step, &mark);) {
		if (time(NULL) >= mark.wait_until) {
			if (step->batch && !mark.farewell[0])
				slurm_spank_log("moorage: the job ended after a notice to save, so it "
						"does not count as complete");
			stop_job(&mark);
			stopped = true;
			/* Lets Slurm's TERM reach the script before its srun returns. */
			if (!step->batch)
				sleep(1);
			break;
		}
		usleep(POLL_US);
		if (!read_mark(step, &mark))
			return;
	}
	if (step->batch && mark.farewell[0])
		slurm_spank_log("%s", mark.farewell);
}
