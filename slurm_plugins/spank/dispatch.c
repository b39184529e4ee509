/*
 * Slurm's entry points; they only route. On a node each returns success whatever happened, because
 * a failure in slurmstepd may drain it. srun is ended outright, since Slurm would go on after a
 * failure of an `optional` plugin.
 */
#include "moorage.h"

#include <stdlib.h>

SPANK_PLUGIN(moorage, 1)

#define HOOK(name) int slurm_spank_##name(spank_t spank, int count, char **arguments)
#define ARGUMENT(name) plugin_argument(count, arguments, name)
#pragma GCC diagnostic ignored "-Wunused-parameter"

static struct step step;

static bool submitting(void)
{
	return spank_context() == S_CTX_ALLOCATOR || spank_context() == S_CTX_LOCAL;
}

HOOK(init)
{
	if (submitting()) {
		forget_outer_job();
		recall_own_job();
	}
	register_flags(spank);
	return ESPANK_SUCCESS;
}

HOOK(init_post_opt)
{
	if (submitting()) {
		if (!allow_image() || !allow_tier() || !allow_share())
			exit(EXIT_FAILURE);
		if (checkpoints())
			append_to_log();
		if (flags[URGENT] || flags[GPU_MEM])
			nudge_planner(ARGUMENT("planner_host"), ARGUMENT("planner_port"));
	} else if (spank_remote(spank) == 1) {
		recover_flags(spank);
		if (checkpoints() && locate_step(spank, ARGUMENT("run_dir"), &step))
			record_step(spank, &step);
		if (flags[MEM_TIER])
			record_tier(spank, ARGUMENT("run_dir"));
		record_share(spank, ARGUMENT("run_dir"));
	}
	return ESPANK_SUCCESS;
}

HOOK(local_user_init)
{
	if (flags[SIF] && !guard_step(spank))
		exit(EXIT_FAILURE);
	return ESPANK_SUCCESS;
}

HOOK(user_init)
{
	if (checkpoints()) {
		export_environment(spank, &step);
		claim_command(spank, &step);
	}
	export_tier(spank);
	export_share(spank);
	return ESPANK_SUCCESS;
}

HOOK(task_init)
{
	await_share();
	allocate_by_tier(spank);
	if (flags[SIF])
		launch_in_image(spank, ARGUMENT("run_dir"), ARGUMENT("runtime"), ARGUMENT("setuid"));
	start_command_runner(spank, &step);
	return ESPANK_SUCCESS;
}

HOOK(task_post_fork)
{
	if (step.recorded)
		record_task(spank, &step);
	start_share_log(spank);
	return ESPANK_SUCCESS;
}

HOOK(task_exit)
{
	if (step.recorded)
		record_exit(spank);
	summarise_tier(spank);
	/* A job without our flags may still have been a victim, whose log is owed the reason. */
	if (step.recorded ||
	    (!checkpoints() && locate_step(spank, ARGUMENT("run_dir"), &step) && step.batch))
		guard_exit(&step);
	end_share_log(spank);
	if (flags[SIF])
		await_container(spank);
	return ESPANK_SUCCESS;
}

HOOK(exit)
{
	if (step.recorded)
		remove_record(&step);
	remove_tier_record();
	remove_share_record();
	return ESPANK_SUCCESS;
}
