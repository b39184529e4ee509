/* Registers the flags. job_submit.lua judges their values, since a client can skip this code. */
#include "moorage.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *flags[FLAG_COUNT];
int images_named;

static bool same(const char *one, const char *other)
{
	return one && other && !strcmp(one, other);
}

static int add_bind(const char *bind)
{
	const char *earlier = getenv(ALL_BINDS);
	char *all;
	int failed;

	if (earlier && same(bind, getenv(FLAG_VARIABLE "sif_bind")))
		return 0;
	if (asprintf(&all, "%s%s%s", earlier ? earlier : "", earlier ? "," : "", bind) < 0)
		return -1;
	failed = setenv(ALL_BINDS, all, 1);
	free(all);
	return failed;
}

static int remember(int flag, const char *value, int remote)
{
	if (!remote && flag == SIF_BIND && value && !same(value, flags[flag]) && add_bind(value))
		return -1;
	if (flag == SIF && !same(value, flags[flag]) && !same(value, getenv(FLAG_VARIABLE "sif")))
		images_named++;
	free(flags[flag]);
	flags[flag] = strdup(value ? value : "");
	return flags[flag] ? 0 : -1;
}

static struct spank_option options[FLAG_COUNT] = {
	{"urgent", "TIME",
	 "Start within TIME (90s, 5m, 1:30:00) of becoming eligible, preempting if need be.",
	 1, URGENT, remember},
	{"ckpt-dir", "DIR",
	 "The job checkpoints in DIR (%j, %A and %a expand), and is told before preemption "
	 "or its time limit.",
	 1, CKPT_DIR, remember},
	{"ckpt-signal", "[B:]SIG",
	 "Ask the job to save by signalling its steps, or with B: its batch shell.",
	 1, CKPT_SIGNAL, remember},
	{"ckpt-command", "CMD",
	 "Ask the job to save by running CMD in it; exit status 0 means saved.",
	 1, CKPT_COMMAND, remember},
	{"ckpt-continue", "N", "At the time limit, save and requeue, up to N times.",
	 1, CKPT_CONTINUE, remember},
	{"sif", "IMAGE", "Run the script (sbatch) or the tasks (srun) in this Apptainer image.",
	 1, SIF, remember},
	{"sif-bind", "SRC[:DEST[:ro]],...", "Show these files or folders of the host in the image.",
	 1, SIF_BIND, remember},
	{"mem-tier", "latency|bandwidth|capacity|short",
	 "How the job uses memory, on nodes that have fast and slow memory.", 1, MEM_TIER, remember},
	{"mem-input", "PATH,...",
	 "Hold these read-only files or folders in memory, once a node, while the job runs.",
	 1, MEM_INPUT, remember},
	{"gpu-mem", "SIZE", "A share of one GPU, with this much memory (512M, 8G).",
	 1, GPU_MEM, remember},
	{"gpu-role", "train|infer",
	 "What the job does with its share. Inference goes first, and has a latency budget.",
	 1, GPU_ROLE, remember},
};

void register_flags(spank_t spank)
{
	for (int flag = 0; flag < FLAG_COUNT; flag++)
		spank_option_register(spank, &options[flag]);
}

/* With sbatch --export=NONE Slurm passes no flags to the batch step, only copies meant for srun. */
void recover_flags(spank_t spank)
{
	char name[128], value[8192];

	for (int flag = 0; flag < FLAG_COUNT; flag++) {
		snprintf(name, sizeof(name), FLAG_VARIABLE "%s", options[flag].name);
		for (char *dash; (dash = strchr(name, '-'));)
			*dash = '_';
		if (!flags[flag] && !spank_getenv(spank, name, value, sizeof(value)))
			remember(flag, value, 1);
	}
}

bool checkpoints(void)
{
	return flags[CKPT_DIR] || flags[CKPT_SIGNAL] || flags[CKPT_COMMAND];
}

/* The value of `name=value` on the plugin's line in plugstack.conf. */
const char *plugin_argument(int count, char **arguments, const char *name)
{
	size_t length = strlen(name);

	for (int i = 0; i < count; i++)
		if (!strncmp(arguments[i], name, length) && arguments[i][length] == '=')
			return arguments[i] + length + 1;
	return NULL;
}
