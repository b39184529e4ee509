/*
 * --sif. On the node, moorage-sif takes the place of each task's argv[0], so that later plugins,
 * TaskProlog and the user's limits still apply. Slurm hands plugins its own argv, on every release.
 */
#include "moorage.h"

#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "../sif/contract.h"

/* srun puts this before the program, which then cannot run on a node that has no plugin. */
#define STEP_GUARD "/moorage: --sif needs the plugin, which this node has not loaded; did not run "
#define PYXIS "_SLURM_SPANK_OPTION_pyxis_container_"
/* How long a step's end waits for the runtime to clear up, before Slurm kills it. */
#define CLEAR_UP_S 10

static char launcher[PATH_MAX];

static bool refuse(const char *reason)
{
	slurm_error("moorage: --sif: %s", reason);
	return false;
}

/* job_submit.lua sees a heterogeneous job's components one by one, and only the first runs a script. */
static bool allow_component(void)
{
	static char *first;

	if (!first)
		first = strdup(flags[SIF] ? flags[SIF] : "");
	return !first || !flags[SIF] || !strcmp(first, flags[SIF]) ||
	       refuse("the script runs in the first component; give the others' images to srun");
}

/* job_submit.lua never sees a step. sbatch and srun call this once for each component. */
bool allow_image(void)
{
	static const char *const rivals[] = {"multi-prog", "bcast", "container"};
	static char rival[96];
	bool (*is_set)(void *, const char *) = dlsym(RTLD_DEFAULT, "slurm_option_isset");
	void *options = dlsym(RTLD_DEFAULT, "opt");

	if (spank_context() != S_CTX_LOCAL)
		return !strstr(program_invocation_short_name, "sbatch") || allow_component();
	for (size_t i = 0; is_set && options && i < sizeof(rivals) / sizeof(*rivals); i++)
		if (is_set(options, rivals[i]))
			snprintf(rival, sizeof(rival), "cannot go with --%s", rivals[i]);
	if (!flags[SIF])
		return !flags[SIF_BIND] || refuse("name the image that --sif-bind is for");
	if (!is_set || !options)
		return refuse("this srun hides its options from the plugin; tell the administrators");
	if (getenv(PYXIS "image") || getenv(PYXIS "name") || getenv("PYXIS_CONTAINER_IMAGE"))
		return refuse("give either this or pyxis's --container-image");
	if (images_named > 1)
		return refuse("one srun has one image, for all of its components");
	return !rival[0] || refuse(rival);
}

bool guard_step(spank_t spank)
{
	/* srun may free its argv, with its own allocator. */
	char *(*duplicate)(const char *) = dlsym(RTLD_DEFAULT, "slurm_xstrdup");
	char **command, *guarded;
	int count;

	if (spank_get_item(spank, S_JOB_ARGV, &count, &command) || count < 1 || !duplicate ||
	    asprintf(&guarded, STEP_GUARD "%s", command[0]) < 0)
		return refuse("cannot guard the step; tell the administrators");
	if (strncmp(command[0], STEP_GUARD, strlen(STEP_GUARD)))
		command[0] = duplicate(guarded);
	free(guarded);
	return true;
}

static void order(spank_t spank, const char *name, const char *value)
{
	if (value)
		spank_setenv(spank, name, value, 1);
	else
		spank_unsetenv(spank, name);
}

static _Noreturn void fail_task(const char *what, const char *reason)
{
	dprintf(STDERR_FILENO, "moorage: --sif: %s: %s; tell the administrators\n", what, reason);
	_exit(EXIT_NO_CONTAINER);
}

/* In the task's own process, as its user. */
void launch_in_image(spank_t spank, const char *run_dir, const char *runtime, const char *setuid)
{
	char **command, *program, stepd[16], base[PATH_MAX], binds[8192];
	uint32_t step;
	Dl_info plugin;
	int count;

	if (spank_get_item(spank, S_JOB_ARGV, &count, &command) || count < 1 ||
	    spank_get_item(spank, S_JOB_STEPID, &step) || !dladdr(launcher, &plugin) ||
	    !strrchr(plugin.dli_fname, '/'))
		fail_task("the plugin", "cannot reach the task's command");
	program = command[0];
	if (!strncmp(program, STEP_GUARD, strlen(STEP_GUARD)))
		program += strlen(STEP_GUARD);
	/* salloc's shell, at a site that starts it on a node. It needs the host's srun. */
	if (step == SLURM_INTERACTIVE_STEP) {
		command[0] = program;
		return;
	}
	snprintf(launcher, sizeof(launcher), "%.*s/" LAUNCHER,
		 (int)(strrchr(plugin.dli_fname, '/') - plugin.dli_fname), plugin.dli_fname);
	if (access(launcher, X_OK))
		fail_task(launcher, "missing on this node");
	if (spank_getenv(spank, ALL_BINDS, binds, sizeof(binds)))
		binds[0] = '\0';
	snprintf(stepd, sizeof(stepd), "%d", getppid());
	order(spank, ORDER_PROGRAM, program);
	order(spank, ORDER_IMAGE, flags[SIF]);
	order(spank, ORDER_BIND, flags[SIF_BIND] && binds[0] ? binds : flags[SIF_BIND]);
	order(spank, ORDER_SCRIPT, step == SLURM_BATCH_SCRIPT ? program : NULL);
	order(spank, ORDER_RUNTIME, runtime);
	order(spank, ORDER_SETUID, setuid);
	run_dir = locate_run_dir(run_dir, base) ? base : NULL;
	order(spank, ORDER_RUN_DIR, run_dir);
	/* For the library: an image has no moorage.toml in which to find the node daemon. */
	order(spank, "MOORAGE_RUN_DIR", run_dir);
	order(spank, ORDER_STEPD, stepd);
	command[0] = launcher;
}

/* Runs a shell command in the task's container; returns only on failure. */
void shell_in_image(const char *command, char **environment)
{
	environ = environment;
	unsetenv(ORDER_SCRIPT);
	setenv(ORDER_PROGRAM, "/bin/sh", 1);
	execl(launcher, launcher, "-c", command, (char *)NULL);
}

/* A runtime that cannot mount an image unpacks it, and must live to delete that. */
void await_container(spank_t spank)
{
	static uint32_t exited;
	struct sockaddr_un address;
	socklen_t size = keeper_address(&address, getpid());
	uint32_t tasks = 0;
	uid_t uid;

	if (spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks) || ++exited != tasks ||
	    spank_get_item(spank, S_JOB_UID, &uid))
		return;
	for (time_t until = time(NULL) + CLEAR_UP_S; time(NULL) < until; poll(NULL, 0, 5)) {
		struct pollfd keeper = {.events = POLLIN};
		struct ucred peer;
		socklen_t peer_size = sizeof(peer);
		bool there;

		keeper.fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
		there = !connect(keeper.fd, (struct sockaddr *)&address, size) &&
			!getsockopt(keeper.fd, SOL_SOCKET, SO_PEERCRED, &peer, &peer_size) &&
			peer.uid == uid;
		if (there)
			poll(&keeper, 1, 1000);
		close(keeper.fd);
		if (!there)
			return;
	}
}
