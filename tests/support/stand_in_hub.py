"""As much of the Hub's HTTP interface as pushing and loading a model needs, on loopback."""

import base64
import hashlib
import json
import re
import textwrap
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from support.processes import run_python

REPO = r"([^/]+/[^/]+)"
TOKEN_ROLES = {"hf_dummy": "write", "hf_reader": "read"}
UNKNOWN_LICENCE = "no-such-licence"
LOOPBACK_ONLY = """
import sys

def loopback_only(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise RuntimeError(f"tried to reach {arguments[0]}")

sys.addaudithook(loopback_only)
"""


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def commit(self, repo, revision="main"):
        """The id and the files of a branch's head, or of a commit that has been served before."""
        branch = self.server.repos.get(repo if revision == "main" else f"{repo}@{revision}")
        if branch is not None:
            revision = digest(
                b"".join(name.encode() + data for name, data in sorted(branch.items()))
            )
            self.server.commits[repo, revision] = dict(branch)
        return revision, self.server.commits.get((repo, revision))

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path, url = urlsplit(self.path).path, self.server.url
        if path == "/api/repos/create":
            repo = "{organization}/{name}".format(**json.loads(body))
            self.server.repos.setdefault(repo, {})
            return self.reply({"url": f"{url}/{repo}"})
        if path == "/api/validate-yaml":
            if UNKNOWN_LICENCE.encode() in body:
                return self.reply({"errors": [{"message": "The license is unknown"}]}, 400)
            return self.reply({})
        if re.fullmatch(f"/api/models/{REPO}/preupload/main", path):
            inline = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [each | inline for each in json.loads(body)["files"]]})
        if match := re.fullmatch(f"/api/models/{REPO}/commit/main", path):
            repo = match[1]
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    file = line["value"]
                    self.server.repos[repo][file["path"]] = base64.b64decode(file["content"])
                elif line["key"] == "deletedFile":
                    del self.server.repos[repo][line["value"]["path"]]
            sha, _ = self.commit(repo)
            return self.reply({"commitUrl": f"{url}/{repo}/commit/{sha}", "commitOid": sha})
        return self.reply({}, 404)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if status := self.server.status_of(path):
            return self.reply({}, status)
        if path == "/api/whoami-v2":
            token = self.headers["Authorization"].removeprefix("Bearer ")
            if token not in TOKEN_ROLES:
                return self.reply({}, 401)
            return self.reply({"name": "me", "auth": {"accessToken": {"role": TOKEN_ROLES[token]}}})
        match = re.fullmatch(f"(/api/models)?/{REPO}(?:/(\\w+)/([^/]+)/?(.*))?", path)
        if not match or match[2] not in self.server.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        _, repo, action, revision, name = match.groups()
        sha, files = self.commit(repo, revision or "main")
        if files is None:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        if action in (None, "revision"):
            siblings = [{"rfilename": name} for name in files]
            return self.reply({"id": repo, "sha": sha, "siblings": siblings})
        if action == "tree" and not name:
            return self.reply(
                [
                    {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                    for name, data in files.items()
                ]
            )
        if action == "resolve" and name in files:
            return self.reply(files[name], ETag=f'"{digest(files[name])}"', X_Repo_Commit=sha)
        return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(repos, status_of=lambda path: None):
    """Serve and update `repos`, each a dict of file names to bytes. Yields the address.

    A branch is a repository named "owner/name@branch". `status_of` sees the path of each GET and
    HEAD, and may return an error's status to answer with.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.url = repos, f"http://127.0.0.1:{server.server_port}"
        server.commits, server.status_of = {}, status_of
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.url
        finally:
            server.shutdown()


def run_client(repos, home, code, *arguments, **options):
    """Run code in a new process whose Hub serves `repos`, with its cache in `home`.

    The client reads the Hub's address when it is imported. Returns that address.
    """
    with serving(repos, **options) as address:
        run_python(
            LOOPBACK_ONLY + textwrap.dedent(code),
            *arguments,
            HF_ENDPOINT=address,
            HF_TOKEN="hf_dummy",
            HF_HOME=str(home),
            HF_HUB_CACHE=str(home / "hub"),
            HF_HUB_OFFLINE="0",
            HF_HUB_DISABLE_XET="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            CUDA_VISIBLE_DEVICES="",
            no_proxy="*",
        )
    return address
