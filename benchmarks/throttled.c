/*
 * Shows a folder through FUSE as one slow device. throttled.py builds and runs it:
 *   throttled BACKING MOUNT_POINT BYTES_PER_S LATENCY_S
 * It prints a line once mounted. On TERM, or its parent's death, it unmounts and removes the point.
 * The low-level API, because the one with paths cannot stat a file that was unlinked while open.
 */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 312
#include <dirent.h>
#include <errno.h>
#include <fuse3/fuse_lowlevel.h>
#include <math.h>
#include <pthread.h>
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#define REQUEST_BYTES (1 << 20)
/* Each waiting request holds a thread. */
#define THREADS 64
/* Names and attributes may be cached, since nothing else writes to the backing folder. */
#define CACHED_S 60.0
/* From an answer to the caller's next request: two wake-ups, and the kernel's copy of the data. */
#define ROUND_TRIP_S(bytes) (150e-6 + (bytes) / 4e9)
/* The most that a stream makes up after late answers. */
#define CATCH_UP_S 2e-3

static struct {
	pthread_mutex_t lock;
	double bytes_per_s, latency_s, free_at;
	double due_at, answered_at, answered_bytes; /* of the latest answer */
} device = { .lock = PTHREAD_MUTEX_INITIALIZER };

static double now_s(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

/*
 * Returns when the answer is due. A request on the heels of an answer counts as made when that
 * answer was due, which hides FUSE's own time. One that follows a pause earns nothing.
 */
static double take_turn(double arrived_at, size_t bytes)
{
	pthread_mutex_lock(&device.lock);
	if (arrived_at - device.answered_at < ROUND_TRIP_S(fmax(bytes, device.answered_bytes)))
		arrived_at = fmax(device.due_at, arrived_at - CATCH_UP_S);
	device.free_at = fmax(device.free_at, arrived_at) + bytes / device.bytes_per_s;
	double due_at = device.free_at + device.latency_s;
	pthread_mutex_unlock(&device.lock);
	return due_at;
}

static void wait_until(double due_at, size_t bytes)
{
	struct timespec due = { due_at, fmod(due_at, 1) * 1e9 };

	while (now_s() < due_at && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL) == EINTR)
		;
	pthread_mutex_lock(&device.lock);
	device.due_at = due_at;
	device.answered_at = now_s();
	device.answered_bytes = bytes;
	pthread_mutex_unlock(&device.lock);
}

/* A file that the kernel knows. Its address is its FUSE number. */
static struct node {
	ino_t inode;
	int fd;
	uint64_t lookups;
} root;
static void *nodes;
static pthread_mutex_t nodes_lock = PTHREAD_MUTEX_INITIALIZER;

static int by_inode(const void *first, const void *second)
{
	const struct node *a = first, *b = second;

	return (a->inode > b->inode) - (a->inode < b->inode);
}

static int fd_of(fuse_ino_t id)
{
	return (id == FUSE_ROOT_ID ? &root : (struct node *)id)->fd;
}

/* Most calls refuse an O_PATH descriptor, but take its name under /proc. */
static char *path_of(fuse_ino_t id)
{
	static __thread char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd_of(id));
	return path;
}

static void reply_status(fuse_req_t req, int result)
{
	fuse_reply_err(req, result < 0 ? errno : 0);
}

static int find(fuse_ino_t parent, const char *name, struct fuse_entry_param *entry)
{
	int fd = openat(fd_of(parent), name, O_PATH | O_NOFOLLOW);

	if (fd < 0)
		return -1;
	*entry = (struct fuse_entry_param){ .attr_timeout = CACHED_S, .entry_timeout = CACHED_S };
	fstat(fd, &entry->attr);
	struct node *fresh = malloc(sizeof(*fresh));
	*fresh = (struct node){ .inode = entry->attr.st_ino, .fd = fd };
	pthread_mutex_lock(&nodes_lock);
	struct node *node = *(struct node **)tsearch(fresh, &nodes, by_inode);
	node->lookups++;
	pthread_mutex_unlock(&nodes_lock);
	entry->ino = (fuse_ino_t)node;
	if (node != fresh) {
		close(fd);
		free(fresh);
	}
	return 0;
}

static void on_lookup(fuse_req_t req, fuse_ino_t parent, const char *name)
{
	struct fuse_entry_param entry;

	if (find(parent, name, &entry) < 0)
		fuse_reply_err(req, errno);
	else
		fuse_reply_entry(req, &entry);
}

static void on_forget(fuse_req_t req, fuse_ino_t id, uint64_t lookups)
{
	struct node *node = (struct node *)id;

	pthread_mutex_lock(&nodes_lock);
	int gone = id != FUSE_ROOT_ID && !(node->lookups -= lookups);
	if (gone)
		tdelete(node, &nodes, by_inode);
	pthread_mutex_unlock(&nodes_lock);
	if (gone) {
		close(node->fd);
		free(node);
	}
	fuse_reply_none(req);
}

static void on_getattr(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
	struct stat status;

	if (fstat(file ? (int)file->fh : fd_of(id), &status) < 0)
		fuse_reply_err(req, errno);
	else
		fuse_reply_attr(req, &status, CACHED_S);
}

static void on_setattr(fuse_req_t req, fuse_ino_t id, struct stat *to, int set,
		       struct fuse_file_info *file)
{
	struct timespec omit = { .tv_nsec = UTIME_OMIT };
	struct timespec times[] = { set & FUSE_SET_ATTR_ATIME ? to->st_atim : omit,
				    set & FUSE_SET_ATTR_MTIME ? to->st_mtim : omit };
	uid_t user = set & FUSE_SET_ATTR_UID ? to->st_uid : (uid_t)-1;
	gid_t group = set & FUSE_SET_ATTR_GID ? to->st_gid : (gid_t)-1;
	const char *path = path_of(id);

	if ((set & FUSE_SET_ATTR_MODE && chmod(path, to->st_mode)) ||
	    (set & (FUSE_SET_ATTR_UID | FUSE_SET_ATTR_GID) && chown(path, user, group)) ||
	    (set & FUSE_SET_ATTR_SIZE && truncate(path, to->st_size)) ||
	    utimensat(AT_FDCWD, path, times, 0))
		fuse_reply_err(req, errno);
	else
		on_getattr(req, id, file);
}

static void on_mkdir(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode)
{
	if (mkdirat(fd_of(parent), name, mode) < 0)
		fuse_reply_err(req, errno);
	else
		on_lookup(req, parent, name);
}

static void on_link(fuse_req_t req, fuse_ino_t id, fuse_ino_t parent, const char *name)
{
	if (linkat(AT_FDCWD, path_of(id), fd_of(parent), name, AT_SYMLINK_FOLLOW) < 0)
		fuse_reply_err(req, errno);
	else
		on_lookup(req, parent, name);
}

static void on_unlink(fuse_req_t req, fuse_ino_t parent, const char *name)
{
	reply_status(req, unlinkat(fd_of(parent), name, 0));
}

static void on_rmdir(fuse_req_t req, fuse_ino_t parent, const char *name)
{
	reply_status(req, unlinkat(fd_of(parent), name, AT_REMOVEDIR));
}

static void on_rename(fuse_req_t req, fuse_ino_t parent, const char *name, fuse_ino_t new_parent,
		      const char *new_name, unsigned int flags)
{
	reply_status(req, renameat2(fd_of(parent), name, fd_of(new_parent), new_name, flags));
}

/* O_DIRECT stops here: the buffers are not aligned, and direct_io already keeps out the cache. */
static int open_backing(int folder, const char *name, mode_t mode, struct fuse_file_info *file)
{
	int fd = openat(folder, name, file->flags & ~(O_DIRECT | O_NOFOLLOW), mode);

	file->fh = fd;
	file->direct_io = 1;
	return fd;
}

static void on_open(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
	if (open_backing(AT_FDCWD, path_of(id), 0, file) < 0)
		fuse_reply_err(req, errno);
	else
		fuse_reply_open(req, file);
}

static void on_create(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode,
		      struct fuse_file_info *file)
{
	struct fuse_entry_param entry;

	if (open_backing(fd_of(parent), name, mode, file) < 0) {
		fuse_reply_err(req, errno);
	} else if (find(parent, name, &entry) < 0) {
		fuse_reply_err(req, errno);
		close(file->fh);
	} else {
		fuse_reply_create(req, &entry, file);
	}
}

static void on_release(fuse_req_t req, fuse_ino_t, struct fuse_file_info *file)
{
	reply_status(req, close(file->fh));
}

static void on_read(fuse_req_t req, fuse_ino_t, size_t size, off_t at, struct fuse_file_info *file)
{
	static __thread char buffer[REQUEST_BYTES];
	double arrived_at = now_s();
	ssize_t done = pread(file->fh, buffer, size < sizeof(buffer) ? size : sizeof(buffer), at);

	if (done < 0) {
		fuse_reply_err(req, errno);
		return;
	}
	wait_until(take_turn(arrived_at, done), done);
	fuse_reply_buf(req, buffer, done);
}

static void on_write(fuse_req_t req, fuse_ino_t, const char *data, size_t size, off_t at,
		     struct fuse_file_info *file)
{
	double due_at = take_turn(now_s(), size);
	ssize_t done = pwrite(file->fh, data, size, at);

	if (done < 0) {
		fuse_reply_err(req, errno);
		return;
	}
	wait_until(due_at, done);
	fuse_reply_write(req, done);
}

static void on_fsync(fuse_req_t req, fuse_ino_t, int data_only, struct fuse_file_info *file)
{
	reply_status(req, data_only ? fdatasync(file->fh) : fsync(file->fh));
}

static void on_fallocate(fuse_req_t req, fuse_ino_t, int mode, off_t at, off_t size,
			 struct fuse_file_info *file)
{
	reply_status(req, fallocate(file->fh, mode, at, size));
}

static void on_opendir(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file)
{
	int fd = openat(fd_of(id), ".", O_RDONLY);

	file->fh = fd;
	if (fd < 0)
		fuse_reply_err(req, errno);
	else
		fuse_reply_open(req, file);
}

static void on_readdir(fuse_req_t req, fuse_ino_t, size_t size, off_t at,
		       struct fuse_file_info *file)
{
	_Alignas(struct dirent64) char listed[4096], reply[4096];
	ssize_t end = lseek(file->fh, at, SEEK_SET) < 0 ? -1 :
		getdents64(file->fh, listed, sizeof(listed));
	size_t room = size < sizeof(reply) ? size : sizeof(reply), used = 0;

	if (end < 0) {
		fuse_reply_err(req, errno);
		return;
	}
	for (ssize_t next = 0; next < end;) {
		struct dirent64 *entry = (struct dirent64 *)(listed + next);
		struct stat status = { .st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type) };
		size_t needs = fuse_add_direntry(req, reply + used, room - used, entry->d_name,
						 &status, entry->d_off);

		if (needs > room - used)
			break;
		used += needs;
		next += entry->d_reclen;
	}
	fuse_reply_buf(req, reply, used);
}

static void on_statfs(fuse_req_t req, fuse_ino_t id)
{
	struct statvfs status;

	if (fstatvfs(fd_of(id), &status) < 0)
		fuse_reply_err(req, errno);
	else
		fuse_reply_statfs(req, &status);
}

static void on_init(void *, struct fuse_conn_info *connection)
{
	connection->max_write = REQUEST_BYTES;
	/* It would ask for the attributes before reads, for a cache that is not used. */
	connection->want &= ~FUSE_CAP_AUTO_INVAL_DATA;
}

/* Locks are left to the kernel, which keeps them among this machine's processes. */
static const struct fuse_lowlevel_ops operations = {
	.init = on_init, .lookup = on_lookup, .forget = on_forget, .statfs = on_statfs,
	.getattr = on_getattr, .setattr = on_setattr, .mkdir = on_mkdir, .rmdir = on_rmdir,
	.link = on_link, .unlink = on_unlink, .rename = on_rename,
	.open = on_open, .create = on_create, .release = on_release,
	.read = on_read, .write = on_write, .fsync = on_fsync, .fallocate = on_fallocate,
	.opendir = on_opendir, .readdir = on_readdir, .fsyncdir = on_fsync, .releasedir = on_release,
};

int main(int count, char **arguments)
{
	struct fuse_args options = FUSE_ARGS_INIT(1, arguments);
	struct rlimit files;

	if (count != 5)
		return 2;
	device.bytes_per_s = atof(arguments[3]);
	device.latency_s = atof(arguments[4]);
	if ((root.fd = open(arguments[1], O_PATH | O_DIRECTORY)) < 0) {
		perror(arguments[1]);
		return 1;
	}
	/* The kernel has applied the caller's mask. */
	umask(0);
	/* Each node holds a descriptor. */
	getrlimit(RLIMIT_NOFILE, &files);
	files.rlim_cur = files.rlim_max;
	setrlimit(RLIMIT_NOFILE, &files);
	prctl(PR_SET_TIMERSLACK, 1);
	prctl(PR_SET_PDEATHSIG, SIGTERM);

	struct fuse_session *session = fuse_session_new(&options, &operations, sizeof(operations), NULL);
	if (!session || fuse_set_signal_handlers(session) || fuse_session_mount(session, arguments[2]))
		return 1;
	/* This fails if the parent died before PR_SET_PDEATHSIG. */
	if (puts("mounted") >= 0 && !fflush(stdout)) {
		struct fuse_loop_config *loop = fuse_loop_cfg_create();

		fuse_loop_cfg_set_max_threads(loop, THREADS);
		fuse_session_loop_mt(session, loop);
	}
	fuse_session_unmount(session);
	return rmdir(arguments[2]) < 0;
}
