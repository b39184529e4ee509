/*
 * moorage-sif: turns a task into the same task inside its image, or fails it with the reason.
 *
 * The task does not run under the runtime. It enters a container that the runtime holds open, so
 * it keeps its pid, gets each signal once, and shares one mount with its step's other tasks.
 */
#include "launcher.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct order order;

void fail(const char *format, ...)
{
	char reason[PATH_MAX + 2048], line[2 * sizeof(reason)];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(reason, sizeof(reason), format, arguments);
	va_end(arguments);
	snprintf(line, sizeof(line), "moorage: --sif=%.*s: %s", PATH_MAX,
		 order.image ? order.image : "", reason);
	for (char *c = line; *c; c++)
		if ((unsigned char)*c < ' ')
			*c = '?';
	fprintf(stderr, "%s\n", line);
	_exit(EXIT_NO_CONTAINER);
}

char *text(const char *format, ...)
{
	va_list arguments;
	char *made;

	va_start(arguments, format);
	if (vasprintf(&made, format, arguments) < 0)
		fail("out of memory");
	va_end(arguments);
	return made;
}

/* With a NUL after it. */
char *read_whole(const char *path, size_t *size)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	char *content = NULL, block[16384];
	FILE *out = open_memstream(&content, size);
	ssize_t count = -1;

	while (fd >= 0 && out && (count = read(fd, block, sizeof(block))) > 0)
		fwrite(block, 1, count, out);
	if (count < 0 || fclose(out))
		fail("cannot read %s: %s", path, strerror(errno));
	close(fd);
	return content;
}

static char *take(const char *name)
{
	char *value = getenv(name) ? text("%s", getenv(name)) : NULL;

	unsetenv(name);
	return value;
}

static void take_order(void)
{
	order = (struct order){
		.program = take(ORDER_PROGRAM), .image = take(ORDER_IMAGE),
		.bind = take(ORDER_BIND),       .script = take(ORDER_SCRIPT),
		.runtime = take(ORDER_RUNTIME), .setuid = take(ORDER_SETUID),
		.run_dir = take(ORDER_RUN_DIR), .stepd = take(ORDER_STEPD),
	};
	if (!order.program || !order.image || !order.stepd)
		fail(LAUNCHER " is started by Moorage's Slurm plugin; give --sif to sbatch or srun");
	if (!(order.workdir = getcwd(NULL, 0)))
		fail("the working directory is gone: %s", strerror(errno));
}

static _Noreturn void explain_exec(int error)
{
	char line[256] = "";
	FILE *script = error == ENOENT && strchr(order.program, '/') ? fopen(order.program, "re") : NULL;

	if (script && fgets(line, sizeof(line), script) && !strncmp(line, "#!", 2))
		fprintf(stderr, "moorage: --sif=%s: the image has no %.*s to run the script with\n",
			order.image, (int)strcspn(line + 2, "\n"), line + 2);
	else
		fprintf(stderr, "moorage: --sif=%s: cannot run %s in the image: %s\n", order.image,
			order.program, strerror(error));
	/* As a shell has it. */
	_exit(error == ENOENT ? 127 : 126);
}

int main(int count, char **command)
{
	struct opening opening;
	char *image;

	if (count < 1)
		return EXIT_NO_CONTAINER;
	take_order();
	command[0] = order.program;
	image = checked_image();
	if (order.script)
		remove_guard(order.script);
	if (order.setuid) {
		/* Without a user namespace, only the runtime may enter its container. */
		command = runtime_command(staged_image(image), command);
		execv(command[0], command);
		fail("cannot run %s: %s", command[0], strerror(errno));
	}
	opening = open_container(image);
	enter_container(&opening);
	execvp(command[0], command);
	explain_exec(errno);
}
