/* Submits COUNT plain jobs, each a record of its own, many times quicker than sbatch can. */
#include <slurm/slurm.h>
#include <slurm/slurm_errno.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **arguments)
{
	char *environment[] = { "PATH=/usr/bin:/bin" };

	if (count != 2)
		return 2;
	slurm_init(NULL);
	for (int left = atoi(arguments[1]); left > 0; left--) {
		submit_response_msg_t *response;
		job_desc_msg_t job;

		slurm_init_job_desc_msg(&job);
		job.name = "queued";
		job.script = "#!/bin/sh\nexec sleep 3600\n";
		job.environment = environment;
		job.env_size = 1;
		job.work_dir = "/";
		job.std_out = "/dev/null";
		job.user_id = getuid();
		job.group_id = getgid();
		job.min_nodes = 1 + left % 4;
		job.time_limit = 1 + left % 60;
		if (slurm_submit_batch_job(&job, &response)) {
			slurm_perror("fill_queue");
			return 1;
		}
		slurm_free_submit_response_response_msg(response);
	}
	return 0;
}
