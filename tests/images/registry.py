"""A root file system as an OCI image: in an archive, or served as a registry does, on loopback."""

import contextlib
import gzip
import hashlib
import io
import json
import platform
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OCI = "application/vnd.oci.image"


class Oci:
    def __init__(self, tarball):
        self.blobs = {}
        layer = tarball.read_bytes()
        settings = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {},
            "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": self._add("config.v1+json", json.dumps(settings).encode()),
            "layers": [self._add("layer.v1.tar+gzip", gzip.compress(layer, 1))],
        }
        self.manifest = self._add("manifest.v1+json", json.dumps(manifest).encode())

    def _add(self, kind, data):
        self.blobs[_digest(data)] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": _digest(data), "size": len(data)}

    def write(self, path):
        files = {f"blobs/{name.replace(':', '/')}": data for name, data in self.blobs.items()}
        files["oci-layout"] = b'{"imageLayoutVersion": "1.0.0"}'
        files["index.json"] = json.dumps(
            {"schemaVersion": 2, "manifests": [self.manifest]}
        ).encode()
        with tarfile.open(path, "w") as archive:
            for name in ("blobs", "blobs/sha256"):
                folder = tarfile.TarInfo(name)
                folder.type, folder.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(folder)
            for name, data in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
        return path

    @contextlib.contextmanager
    def served(self):
        """Gives the registry's address. Its one image is `site/base:1`."""
        manifest = self.blobs[self.manifest["digest"]]
        pages = {"/v2/": b"{}"}
        pages |= {f"/v2/site/base/manifests/{name}": manifest for name in ("1", _digest(manifest))}
        pages |= {f"/v2/site/base/blobs/{name}": data for name, data in self.blobs.items()}

        class Handler(BaseHTTPRequestHandler):
            def do_HEAD(self):
                self.page = pages.get(self.path, b"")
                self.send_response(200 if self.page else 404)
                self.send_header("Content-Type", f"{OCI}.manifest.v1+json")
                self.send_header("Content-Length", str(len(self.page)))
                self.send_header("Docker-Content-Digest", _digest(self.page))
                self.end_headers()

            def do_GET(self):
                self.do_HEAD()
                self.wfile.write(self.page)

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,)).start()
            try:
                yield f"127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
