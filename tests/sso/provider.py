"""Runs Glewlwyd, a real OIDC provider, behind a proxy that can alter its token requests and responses."""

import base64
import http.client
import http.cookiejar
import http.server
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import threading
import time
import urllib.error
import urllib.request
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

WAIT_TIMEOUT_SECONDS = 60
CONTROLLER_URL = os.environ["CONTROLLER_URL"]
PROXY_PORT, PROVIDER_PORT = int(os.environ["PROXY_PORT"]), int(os.environ["PROVIDER_PORT"])
# The controller is at 127.0.0.1, so a browser treats the provider as another site.
PROVIDER_URL = f"http://localhost:{PROXY_PORT}"
CLIENT_SECRET = os.environ["CLIENT_SECRET"]
PASSWORD = "password-of-every-user"
SCHEMA_PATH = "/usr/share/dbconfig-common/data/glewlwyd/install/sqlite3"
GROUPS_BY_USER = {
    "sre": ["staff", "web-team", "sre"],
    "developer": ["staff", "web-team"],
    "auditor": ["staff"],
    "contractor": ["suppliers"],
    "guest": [],
}

CONFIG = f"""
port = {PROVIDER_PORT}
bind_address = "127.0.0.1"
external_url = "{PROVIDER_URL}"
login_url = "login.html"
api_prefix = "api"
static_files_path = "{Path.cwd()}/webapp/"
static_files_mime_types = (
  {{ extension = ".html", mime_type = "text/html" }},
  {{ extension = ".css", mime_type = "text/css" }},
  {{ extension = ".js", mime_type = "application/javascript" }},
  {{ extension = ".json", mime_type = "application/json" }}
)
log_mode = "console"
log_level = "WARNING"
cookie_secure = 0
admin_scope = "g_admin"
profile_scope = "g_profile"
user_module_path = "/usr/lib/glewlwyd/user"
user_middleware_module_path = "middleware"
client_module_path = "/usr/lib/glewlwyd/client"
user_auth_scheme_module_path = "/usr/lib/glewlwyd/scheme"
plugin_module_path = "/usr/lib/glewlwyd/plugin"
hash_algorithm = "SHA256"
database = {{ type = "sqlite3", path = "glewlwyd.db" }}
"""


def wait_for_value(get_value):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"there is still no value after {WAIT_TIMEOUT_SECONDS} s"
        time.sleep(0.02)
    return value


def run_openssl(*arguments, stdin=b""):
    return subprocess.run(["openssl", *arguments], input=stdin, capture_output=True, check=True).stdout


def generate_key(path):
    run_openssl("genrsa", "-out", path, "2048")
    return path


def encode_base64(content):
    return base64.urlsafe_b64encode(content).decode().rstrip("=")


def decode_segment(id_token, index):
    return json.loads(base64.urlsafe_b64decode(id_token.split(".")[index] + "=="))


def sign_token(id_token, key_path, **changed_claims):
    """Returns `id_token` with its header, `changed_claims`, and an RS256 signature by `key_path`."""
    claims = json.dumps(decode_segment(id_token, 1) | changed_claims)
    content = f"{id_token.split('.')[0]}.{encode_base64(claims.encode())}"
    return f"{content}.{encode_base64(run_openssl('dgst', '-sha256', '-sign', key_path, stdin=content.encode()))}"


class RedirectBlocker(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_arguments):
        return None


class HttpSession:
    """An HTTP client that keeps cookies, and follows no redirect."""

    def __init__(self, tls_context=None):
        self.cookies = http.cookiejar.CookieJar()
        self.opener = urllib.request.build_opener(
            RedirectBlocker,
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPCookieProcessor(self.cookies),
            urllib.request.HTTPSHandler(context=tls_context),
        )

    def send_request(self, method, url, body=None, headers=None):
        """Returns the status, the headers and the body of the response. `body` is sent as JSON."""
        content = None if body is None else json.dumps(body).encode()
        headers = {"content-type": "application/json"} | (headers or {})
        request = urllib.request.Request(url, content, headers, method=method)
        try:
            response = self.opener.open(request, timeout=WAIT_TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read().decode()

    def get_redirect(self, url, headers=None):
        status, response_headers, body = self.send_request("GET", url, headers=headers)
        assert status in (302, 303), (url, status, body)
        return response_headers["location"]

    def call_provider(self, method, path, body=None):
        status, _, text = self.send_request(method, f"{PROVIDER_URL}/api{path}", body)
        assert status == 200, (method, path, status, text)
        return text


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    def forward_request(self):
        provider = self.server.provider
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        is_token_request = self.path == "/api/oidc/token"
        if is_token_request:
            body = urlencode(provider.edit_token_request(dict(parse_qsl(body.decode())))).encode()
        excluded_headers = ("content-length", "accept-encoding", "connection", "transfer-encoding")
        headers = {name: value for name, value in self.headers.items() if name.lower() not in excluded_headers}
        with closing(http.client.HTTPConnection("127.0.0.1", PROVIDER_PORT)) as connection:
            connection.request(self.command, self.path, body or None, headers)
            response = connection.getresponse()
            status, content = response.status, response.read()
        if is_token_request:
            provider.token_responses.append((status, json.loads(content)))
            status, document = provider.edit_token_response(status, json.loads(content))
            content = json.dumps(document).encode()
        self.send_response_only(status)
        for name, value in response.getheaders():
            if name.lower() not in excluded_headers:
                self.send_header(name, value)
        self.send_header("content-length", str(len(content)))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = forward_request


class Provider:
    """Has the client `fleetcap`, and the users of GROUPS_BY_USER. The test's sandbox ends the process."""

    def __init__(self):
        # The status and the body of each token response, as Glewlwyd sent it.
        self.token_responses = []
        self.edit_token_request = lambda form: form
        self.edit_token_response = lambda status, document: (status, document)
        self.key_path = generate_key("first-key.pem")
        self.start_servers()
        self.admin = HttpSession()
        self.admin.call_provider("POST", "/auth/", {"username": "admin", "password": "password"})
        self.admin.call_provider("POST", "/mod/plugin/", self.build_plugin())
        self.admin.call_provider("PUT", "/scope/openid", {"password_required": True, "scheme": {}})
        client = {
            "client_id": "fleetcap",
            "name": "fleetcap",
            "confidential": True,
            "client_secret": CLIENT_SECRET,
            "token_endpoint_auth_method": ["client_secret_basic"],
            "authorization_type": ["code"],
            "redirect_uri": [f"{CONTROLLER_URL}/oidc/callback"],
            "scope": [],
        }
        self.admin.call_provider("POST", "/client/", client)
        for name, groups in GROUPS_BY_USER.items():
            user = {"username": name, "email": f"{name}@example.com", "password": PASSWORD, "groups": groups}
            self.admin.call_provider("POST", "/user/", user | {"scope": ["openid", "g_profile"]})

    def start_servers(self):
        Path("middleware").mkdir()
        # Debian's directory has symbolic links to other packages, which Glewlwyd does not serve.
        shutil.copytree("/usr/share/glewlwyd/webapp", "webapp", ignore=shutil.ignore_patterns("*.map", "config.json"))
        shutil.copy("/usr/share/glewlwyd/templates/config.json", "webapp")
        Path("glewlwyd.conf").write_text(CONFIG)
        user_settings = {
            "use-glewlwyd-connection": True,
            "pbkdf2-iterations": 1000,
            "data-format": {"groups": {"multiple": True, "read": True, "write": True}},
        }
        with closing(sqlite3.connect("glewlwyd.db")) as database:
            database.executescript("PRAGMA synchronous = OFF;" + Path(SCHEMA_PATH).read_text())
            database.execute("UPDATE g_user_module_instance SET gumi_parameters = ?", [json.dumps(user_settings)])
            database.commit()
        with open("logs/glewlwyd.log", "w") as log:
            self.process = subprocess.Popen([os.environ["GLEWLWYD"], "-c", "glewlwyd.conf"], stdout=log, stderr=log)
        wait_for_value(self.is_listening)
        proxy = http.server.ThreadingHTTPServer(("127.0.0.1", PROXY_PORT), ProxyHandler)
        proxy.provider = self
        threading.Thread(target=proxy.serve_forever, daemon=True).start()

    def is_listening(self):
        assert self.process.poll() is None, Path("logs/glewlwyd.log").read_text()
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", PROVIDER_PORT)):
            return True
        return False

    def build_plugin(self):
        parameters = {
            "iss": f"{PROVIDER_URL}/api/oidc",
            "jwt-type": "rsa",
            "jwt-key-size": "256",
            "key": Path(self.key_path).read_text(),
            "cert": run_openssl("rsa", "-in", self.key_path, "-pubout").decode(),
            "jwks-show": True,
            "access-token-duration": 3600,
            "refresh-token-duration": 3600,
            "code-duration": 600,
            "auth-type-code-enabled": True,
            "pkce-allowed": True,
            "pkce-required": True,
            "subject-type": "public",
            "allowed-scope": ["openid"],
            "email-claim": "mandatory",
            "claims": [{"name": "groups", "user-property": "groups", "type": "string", "mandatory": True}],
        }
        return {"module": "oidc", "name": "oidc", "display_name": "OIDC", "parameters": parameters}

    def rotate_key(self):
        self.key_path = generate_key("second-key.pem")
        self.admin.call_provider("PUT", "/mod/plugin/oidc", self.build_plugin())
        self.admin.call_provider("PUT", "/mod/plugin/oidc/reset")

    def replace_id_tokens(self, replace_token):
        """Passes each later ID token through `replace_token`."""
        self.edit_token_response = lambda status, document: (
            status,
            document | {"id_token": replace_token(document["id_token"])},
        )

    def get_last_id_token(self):
        return self.token_responses[-1][1]["id_token"]
