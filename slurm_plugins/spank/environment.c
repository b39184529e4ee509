/* Tells a job, through its environment, where to checkpoint and how to reach the node daemon. */
#include "moorage.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Whether the batch step has already acted on this value of a flag. */
bool inherited(spank_t spank, const char *variable, const char *value)
{
	size_t size = strlen(value) + 1;
	char *found = malloc(size);
	bool same = found && !spank_getenv(spank, variable, found, (int)size) && !strcmp(found, value);

	free(found);
	return same;
}

static void expand_directory(spank_t spank, const char *pattern, FILE *out)
{
	uint32_t job = 0, array = 0, element = NO_VAL;
	char base[PATH_MAX];
	bool distinct = false;

	spank_get_item(spank, S_JOB_ID, &job);
	spank_get_item(spank, S_JOB_ARRAY_ID, &array);
	spank_get_item(spank, S_JOB_ARRAY_TASK_ID, &element);
	/* No shell expands the tilde in --ckpt-dir=~/run. */
	if (!strncmp(pattern, "~/", 2) && !spank_getenv(spank, "HOME", base, sizeof(base))) {
		fputs(base, out);
		pattern++;
	} else if (pattern[0] != '/' && getcwd(base, sizeof(base))) {
		fprintf(out, "%s/", base);
	}
	for (const char *c = pattern; *c; c++) {
		if (*c != '%' || !c[1] || !strchr("jAa%", c[1])) {
			fputc(*c, out);
			continue;
		}
		c++;
		distinct |= *c == 'j' || *c == 'a';
		if (*c == '%')
			fputc('%', out);
		else if (*c == 'a')
			fprintf(out, "%u", element == NO_VAL ? 0 : element);
		else
			fprintf(out, "%u", *c == 'A' && element != NO_VAL ? array : job);
	}
	if (element != NO_VAL && !distinct)
		fprintf(out, "/%u", element);
}

static void export_directory(spank_t spank, const char *pattern)
{
	char *path = NULL;
	size_t size;
	FILE *out;

	/* Steps keep the script's folder, even after a cd or in another part of the job. */
	if (inherited(spank, "MOORAGE_FLAG_DIR", pattern) || !(out = open_memstream(&path, &size)))
		return;
	expand_directory(spank, pattern, out);
	if (!fclose(out)) {
		spank_setenv(spank, "MOORAGE_CKPT_DIR", path, 1);
		spank_setenv(spank, "MOORAGE_FLAG_DIR", pattern, 1);
	}
	free(path);
}

static void export_file(spank_t spank, const struct step *step, const char *variable,
			const char *name)
{
	char path[PATH_MAX];
	bool there = step->recorded && path_in_folder(step, name, path);

	/* A script that touches the file must not fail because it could not be made. */
	spank_setenv(spank, variable, there ? path : "/dev/null", 1);
}

void export_environment(spank_t spank, const struct step *step)
{
	char restarts[16];

	snprintf(restarts, sizeof(restarts), "%u", step->restarts);
	if (step->restarts)
		spank_setenv(spank, "MOORAGE_FLAG_RESTARTS", restarts, 1);
	if (flags[CKPT_DIR])
		export_directory(spank, flags[CKPT_DIR]);
	if (step->recorded)
		spank_setenv(spank, "MOORAGE_SOCKET", step->socket, 1);
	else
		spank_unsetenv(spank, "MOORAGE_SOCKET");
	export_file(spank, step, "MOORAGE_SAVED_FILE", "saved");
	export_file(spank, step, "MOORAGE_FINISHED_FILE", "finished");
	export_file(spank, step, "MOORAGE_NOTICE_FILE", "notice.json");
}
