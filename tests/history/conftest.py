from tests.checkpoint.conftest import daemon, folder, new_daemon, outside_any_job, start

__all__ = ["daemon", "folder", "new_daemon", "outside_any_job", "start"]
