import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import require


def build_image(root, image):
    runtime = shutil.which("apptainer") or shutil.which("singularity")
    subprocess.run([runtime, "--quiet", "build", image, root], check=True)
    image.chmod(0o644)


@pytest.fixture(scope="session")
def image():
    """Busybox, with /marker to tell it from the host. Binding /usr lends it the host's programs."""
    require(shutil.which("apptainer") or shutil.which("singularity"), "Apptainer")
    require(shutil.which("busybox"), "a static busybox")
    folder = Path(tempfile.mkdtemp(prefix="moorage-test-", dir="/tmp"))
    root = folder / "root"
    for name in ("bin", "dev", "etc", "proc", "sys", "tmp", "usr", "var/tmp", ".singularity.d/env"):
        (root / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "bin")
    for applet in set(subprocess.check_output(["busybox", "--list"], text=True).split()):
        if applet != "busybox":
            (root / "bin" / applet).symlink_to("busybox")
    for name in ("lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group", "hosts"):
        (root / "etc" / name).touch()
    (root / "marker").write_text("inside\n")
    (root / ".singularity.d/env/90-own.sh").write_text("echo welcome\nexport FROM_IMAGE=yes\n")
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    build_image(root, folder / "busybox.sif")
    yield folder / "busybox.sif"
    shutil.rmtree(folder)
