/* The command line and the environment for Apptainer or Singularity. */
#include "launcher.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SYSTEM_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

static char **words;
static size_t word_count;

static void add(char *word)
{
	if (!(words = realloc(words, (word_count + 2) * sizeof(*words))))
		fail("out of memory");
	words[word_count++] = word;
	words[word_count] = NULL;
}

static char *find_runtime(void)
{
	static char *const usual[] = {"/usr/local/bin/apptainer", "/usr/bin/apptainer",
				      "/usr/local/bin/singularity", "/usr/bin/singularity"};

	if (order.runtime && access(order.runtime, X_OK))
		fail("the site's containers.runtime, %s: %s", order.runtime, strerror(errno));
	for (size_t i = 0; !order.runtime && i < COUNT(usual); i++)
		if (!access(usual[i], X_OK))
			return usual[i];
	if (!order.runtime)
		fail("this node has no apptainer or singularity; tell the administrators");
	return order.runtime;
}

/* The host's copy of one of these would hide the image's, or is there already. */
static bool is_the_images(const char *path)
{
	static const char *const exactly[] = {"/", "/opt", "/usr", "/usr/local", "/var", "/tmp",
					      "/var/tmp", "/run"};
	static const char *const below[] = {"/bin/", "/sbin/", "/lib/", "/lib64/", "/etc/", "/dev/",
					    "/proc/", "/sys/", "/usr/bin/", "/usr/sbin/", "/usr/lib/"};
	char *folder = text("%s/", path);

	for (size_t i = 0; i < COUNT(exactly); i++)
		if (!strcmp(path, exactly[i]))
			return true;
	for (size_t i = 0; i < COUNT(below); i++)
		if (!strncmp(folder, below[i], strlen(below[i])))
			return true;
	return false;
}

/* --mount takes CSV, so a path may hold the commas and colons that would split a --bind. */
static void show(const char *path)
{
	char quoted[2 * PATH_MAX], *end = quoted;

	if (!path || path[0] != '/' || strlen(path) >= PATH_MAX || is_the_images(path) ||
	    access(path, F_OK))
		return;
	for (const char *c = path; *c; *end++ = *c++)
		if (*c == '"')
			*end++ = '"';
	*end = '\0';
	add(text("--mount=type=bind,\"src=%s\",\"dst=%s\"", quoted, quoted));
}

/* Only what exists can be bound. A failure here is for the job to report, when it saves. */
static const char *made(const char *folder)
{
	char *path = folder ? text("%s/", folder) : NULL;

	for (char *slash = path; slash && (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = '\0';
		mkdir(path, 0777);
	}
	return folder;
}

static bool has_gpus(void)
{
	static const char *const signs[] = {"SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE",
					    "SLURM_SHARDS_ON_NODE"};

	for (size_t i = 0; i < COUNT(signs); i++)
		if (getenv(signs[i]) && *getenv(signs[i]))
			return true;
	return false;
}

static void add_binds(void)
{
	char *binds = order.bind ? text("%s", order.bind) : NULL;

	show(order.workdir);
	show(getenv("TMPDIR"));
	show(made(getenv("MOORAGE_CKPT_DIR")));
	/* The whole folder, since a node daemon that restarts makes a new socket. */
	show(order.run_dir);
	show(getenv("CUDA_MPS_PIPE_DIRECTORY"));
	show(getenv("PMIX_SERVER_TMPDIR"));
	show(order.script);
	for (char *bind; (bind = strsep(&binds, ","));) {
		if (bind[0] == '~' && strchr("/:", bind[1]) && getenv("HOME"))
			bind = text("%s%s", getenv("HOME"), bind + 1);
		if (*bind)
			add(text("--bind=%s", bind));
	}
}

/* Changes this process's environment too. */
char **runtime_command(char *image, char **command)
{
	char *runtime = find_runtime();

	/* The runtime's own helpers often lie beside it. */
	setenv("PATH", text("%.*s:" SYSTEM_PATH, (int)(strrchr(runtime, '/') - runtime), runtime), 1);
	/* Apptainer would fail where SingularityCE unpacks. Only the former has the flag. */
	if (!order.setuid && access("/dev/fuse", R_OK | W_OK))
		setenv("APPTAINER_UNSQUASH", "true", 1);
	add(runtime);
	add("--silent");
	add("exec");
	if (!order.setuid)
		add("--userns");
	if (has_gpus())
		add(access("/dev/kfd", F_OK) || !access("/dev/nvidiactl", F_OK) ? "--nv" : "--rocm");
	add_binds();
	add(text("--pwd=%s", order.workdir));
	add(image);
	while (*command)
		add(*command++);
	return words;
}
