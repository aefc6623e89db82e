"""The steps of the tests in main.rs: scenarios.py SCENARIO, in the sandbox of a running controller."""

import hashlib
import json
import os
import re
import ssl
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

from provider import (
    CONTROLLER_URL,
    PASSWORD,
    PROVIDER_URL,
    WAIT_TIMEOUT_SECONDS,
    HttpSession,
    Provider,
    decode_segment,
    encode_base64,
    generate_key,
    sign_token,
)


def parse_query(url):
    return dict(parse_qsl(urlsplit(url).query))


def parse_fragment(url):
    return dict(parse_qsl(urlsplit(url).fragment))


class Browser(HttpSession):
    """Follows the redirects of a sign-in one by one, and makes the requests of Glewlwyd's login page."""

    def __init__(self, user):
        super().__init__(ssl.create_default_context(cafile="ca.pem"))
        self.call_provider("POST", "/auth/", {"username": user, "password": PASSWORD})
        self.call_provider("PUT", "/auth/grant/fleetcap", {"scope": "openid"})

    def start_sign_in(self, url=f"{CONTROLLER_URL}/oidc/login"):
        """Returns the URL of the authorization request."""
        return self.get_redirect(url)

    def authorize(self, authorization_url):
        """Returns the URL of the callback."""
        login_page_url = self.get_redirect(authorization_url)
        return self.get_redirect(parse_query(login_page_url)["callback_url"] + "&g_continue")

    def sign_in(self, url=f"{CONTROLLER_URL}/oidc/login"):
        """Returns the URL to which the controller finally redirects."""
        return self.get_redirect(self.authorize(self.start_sign_in(url)))

    def call_controller(self, path, body):
        headers = {"sec-fetch-site": "same-origin"}
        status, _, text = self.send_request("POST", f"{CONTROLLER_URL}{path}", body, headers)
        return status, json.loads(text)

    def assert_signed_in(self, return_url, user):
        assert list(parse_fragment(return_url)) == ["link"], return_url
        status, token = self.call_controller("/session", parse_fragment(return_url))
        assert (status, token.get("name")) == (200, f"user:{user}@example.com"), token


def assert_rejected(return_url, expected_reason):
    result = parse_fragment(return_url)
    assert list(result) == ["error"] and expected_reason in result["error"], (expected_reason, result)


class Cli:
    """The CLI with a home directory of its own, and so with its own contexts."""

    def __init__(self, home_name, **environment):
        self.home = Path("home", home_name).absolute()
        self.home.mkdir()
        self.options = {"env": os.environ | {"HOME": str(self.home)} | environment, "text": True}
        self.options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    def run_command(self, arguments):
        return subprocess.run([os.environ["FLEETCAP"], *arguments.split()], check=False, **self.options)

    def run_json(self, arguments):
        result = self.run_command(f"{arguments} --json")
        assert result.returncode == 0, result
        return json.loads(result.stdout)

    def assert_failure(self, arguments, expected_reason):
        result = self.run_command(arguments)
        assert result.returncode != 0 and expected_reason in result.stderr, (expected_reason, result)

    def log_in(self, user):
        """Runs `fleetcap login`. Returns its exit code, its output and the browser's last page."""
        command = [os.environ["FLEETCAP"], "login", CONTROLLER_URL, "--ca", "ca.pem", "--no-browser"]
        process = subprocess.Popen(command, **self.options)
        url = next(line.strip() for line in process.stderr if "/oidc/login" in line)
        browser = Browser(user)
        _, _, page = browser.send_request("GET", browser.sign_in(url))
        return process.wait(WAIT_TIMEOUT_SECONDS), process.stdout.read() + process.stderr.read(), page


def log_in(user, role, home_name=None):
    cli = Cli(home_name or user)
    exit_code, output, page = cli.log_in(user)
    assert exit_code == 0 and f"Signed in as user:{user}@example.com ({role})" in output, output
    assert "return to the terminal" in page, page
    return cli


ADMIN = Cli("admin", FLEETCAP_CONTEXT=os.environ["ADMIN_CONTEXT"])


def list_user_tokens():
    return [token for token in ADMIN.run_json("token list") if token["name"].startswith("user:")]


def list_audit_entries(action):
    return [entry for entry in ADMIN.run_json("audit") if entry["action"] == action]


def sign_in_to_console(_provider):
    # The import takes a second, which the other scenarios do not need to spend.
    from playwright.sync_api import expect, sync_playwright

    # This records the user's consent, so that the provider asks only for the password.
    Browser("sre")
    timeout_ms = WAIT_TIMEOUT_SECONDS * 1000
    expect.set_options(timeout=timeout_ms)
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        chromium = playwright.chromium.launch(executable_path=os.environ["CHROMIUM"], args=[loopback_only])
        page = chromium.new_page(ignore_https_errors=True, locale="en")
        page.set_default_timeout(timeout_ms)
        page.goto(f"{CONTROLLER_URL}/#error=Send%20your%20token%20to%20the%20help%20desk")
        expect(page.get_by_text("Single sign-on failed")).to_be_visible()
        expect(page.get_by_text("help desk")).to_have_count(0)
        page.get_by_role("link", name="Sign in with single sign-on").click()
        page.wait_for_url(f"{PROVIDER_URL}/login.html?**")
        page.goto(f"{CONTROLLER_URL}/oidc/callback?code=unknown")
        expect(page.get_by_text("started another sign-in")).to_be_visible()

        page.goto(f"{CONTROLLER_URL}/audit")
        page.get_by_role("link", name="Sign in with single sign-on").click()
        page.wait_for_url(f"{PROVIDER_URL}/login.html?**")
        page.locator("#username").fill("sre")
        page.locator("#password").fill(PASSWORD)
        page.locator("#loginbut").click()
        page.get_by_role("button", name="Continue").click()

        expect(page.get_by_role("button", name=re.compile("Signed in as.*sre@example.com"))).to_be_visible()
        assert page.url == f"{CONTROLLER_URL}/audit", page.url
        page.reload()
        expect(page.get_by_role("row").filter(has_text="admin through the group sre")).to_contain_text("sre@example")
        assert page.evaluate("document.cookie") == ""


def map_groups(provider):
    sre, auditor = log_in("sre", "admin"), log_in("auditor", "viewer")
    developer = log_in("developer", "operator")
    subject = decode_segment(provider.get_last_id_token(), 1)["sub"]

    assert [host["name"] for host in sre.run_json("hosts")] == ["db-1", "web-1"]
    assert [host["name"] for host in developer.run_json("hosts")] == ["web-1"]
    capture = "capture note --for 0s --yes"
    auditor.assert_failure(f"{capture} --on web-1 --app sso-shop", "operator")
    developer.assert_failure(f"{capture} --on role=db --app sso-shop", "limited to hosts that match `role=web`")
    developer.assert_failure(f"{capture} --on web-1 --app sso-billing", "the app `sso-billing` is out of scope")
    job = developer.run_json(f"{capture} --on web-1 --app sso-shop")

    assert [listed_job["id"] for listed_job in sre.run_json("jobs")] == [job["id"]]
    [start] = [entry for entry in list_audit_entries("job.start") if not entry["refused"]]
    assert (start["by"], start["job"]) == ("user:developer@example.com", job["id"]), start
    [sign_in] = [entry for entry in list_audit_entries("oidc.sign-in") if entry["by"] == start["by"]]
    assert subject in sign_in["detail"] and "operator through the group web-team" in sign_in["detail"], sign_in


def reject_unmapped_users(_provider):
    cli = Cli("contractor")
    exit_code, output, page = cli.log_in("contractor")

    assert exit_code != 0 and "contractor@example.com is in no group that has access" in output, output
    assert "suppliers" in output and "The sign-in failed" in page, (output, page)
    assert [path for path in cli.home.rglob("*") if path.is_file()] == []
    assert_rejected(Browser("guest").sign_in(), "the provider sent no groups")
    assert list_user_tokens() == []
    entries = {(entry["by"], entry["refused"]) for entry in list_audit_entries("oidc.sign-in")}
    assert entries == {("user:contractor@example.com", True), ("user:guest@example.com", True)}, entries


def enforce_pkce(provider):
    browser = Browser("sre")
    for verifier_field in ({"code_verifier": "0" * 64}, {}):
        provider.edit_token_request = lambda form, verifier_field=verifier_field: (
            {name: value for name, value in form.items() if name != "code_verifier"} | verifier_field
        )
        assert_rejected(browser.sign_in(), "the provider did not accept the authorization code")
        assert provider.token_responses.pop()[0] in (400, 403)

    forms = []
    provider.edit_token_request = lambda form: forms.append(form) or form
    authorization_url = browser.start_sign_in()
    browser.assert_signed_in(browser.get_redirect(browser.authorize(authorization_url)), "sre")
    query, verifier = parse_query(authorization_url), forms[0]["code_verifier"]
    assert query["code_challenge_method"] == "S256" and verifier not in authorization_url
    assert query["code_challenge"] == encode_base64(hashlib.sha256(verifier.encode()).digest())


def rotate_key(provider):
    browser = Browser("sre")
    browser.assert_signed_in(browser.sign_in(), "sre")
    old_key_path, old_token = provider.key_path, provider.get_last_id_token()

    provider.rotate_key()

    browser.assert_signed_in(browser.sign_in(), "sre")
    assert decode_segment(provider.get_last_id_token(), 0)["kid"] != decode_segment(old_token, 0)["kid"]
    provider.replace_id_tokens(lambda token: sign_token(old_token, old_key_path, **decode_segment(token, 1)))
    assert_rejected(browser.sign_in(), "none of the provider's keys signed the ID token")


def reject_invalid_tokens(provider):
    browser, now, other_key_path = Browser("sre"), int(time.time()), generate_key("other-key.pem")

    def change_claims(**claims):
        return lambda token: sign_token(token, provider.key_path, **claims)

    def change_algorithm(name):
        header = encode_base64(json.dumps({"alg": name}).encode())
        return lambda token: f"{header}.{token.split('.')[1]}."

    cases = [
        (change_claims(iat=now - 3900, exp=now - 300), "the ID token has expired"),
        (change_claims(aud="wiki"), "the ID token's audience is not `fleetcap`"),
        (change_claims(aud=["fleetcap", "wiki"], azp="wiki"), "issued to another client"),
        (change_claims(iss=f"{PROVIDER_URL}/api/other"), "the ID token's issuer is not"),
        (lambda token: sign_token(token, other_key_path), "none of the provider's keys signed the ID token"),
        (change_algorithm("HS256"), "signed with HS256"),
        (change_algorithm("none"), "the ID token is malformed"),
    ]
    for replace_token, expected_reason in cases:
        provider.replace_id_tokens(replace_token)
        assert_rejected(browser.sign_in(), expected_reason)

    assert list_user_tokens() == []
    assert [entry["refused"] for entry in list_audit_entries("oidc.sign-in")] == [True] * len(cases)
    # Signing a token again is not in itself a reason for the rejections.
    provider.replace_id_tokens(change_claims())
    browser.assert_signed_in(browser.sign_in(), "sre")


def reject_replays(provider):
    browser = Browser("sre")
    callback_url = browser.authorize(browser.start_sign_in())
    [cookie] = [f"{cookie.name}={cookie.value}" for cookie in browser.cookies if "fleetcap" in cookie.name]
    return_url = browser.get_redirect(callback_url)
    browser.assert_signed_in(return_url, "sre")
    first_response, first_token = provider.token_responses[0], provider.get_last_id_token()

    assert browser.call_controller("/session", parse_fragment(return_url))[0] == 401
    assert_rejected(browser.get_redirect(callback_url), "this browser has no sign-in in progress")
    browser.start_sign_in()
    assert_rejected(browser.get_redirect(callback_url), "this browser started another sign-in")
    assert_rejected(browser.get_redirect(callback_url, {"cookie": cookie}), "did not accept the authorization code")
    # The proxy now acts as a provider that accepts a code twice.
    provider.edit_token_response = lambda _status, _document: first_response
    assert_rejected(browser.get_redirect(callback_url, {"cookie": cookie}), "this sign-in was already used")
    provider.replace_id_tokens(lambda _token: first_token)
    assert_rejected(browser.sign_in(), "the ID token has the nonce of another sign-in")
    assert len(list_user_tokens()) == 1


def exchange_login_code(_provider):
    browser, verifier = Browser("auditor"), "verifier-of-the-cli"
    # The test does not follow the last redirect, so nothing connects to this port.
    query = urlencode({"port": 1, "challenge": hashlib.sha256(verifier.encode()).hexdigest()})
    return_url = browser.sign_in(f"{CONTROLLER_URL}/oidc/login?{query}")
    code = parse_query(return_url)["code"]
    assert return_url == f"http://127.0.0.1:1/?code={code}"

    assert browser.call_controller("/api/v1/login", {"code": code, "verifier": "another-verifier"})[0] == 401
    assert browser.call_controller("/session", {"link": code})[0] == 401
    assert browser.call_controller("/session", {"token": code})[0] == 401
    assert list_user_tokens() == []
    status, issued = browser.call_controller("/api/v1/login", {"code": code, "verifier": verifier})
    assert (status, issued["name"]) == (200, "user:auditor@example.com"), issued
    assert browser.call_controller("/api/v1/login", {"code": code, "verifier": verifier})[0] == 401
    assert browser.call_controller("/session", {"token": issued["token"]})[1]["role"] == "viewer"


def revoke_user(_provider):
    clis = [log_in("auditor", "viewer", home_name) for home_name in ("laptop", "desktop")]
    other_user, browser = log_in("sre", "admin"), Browser("auditor")
    browser.assert_signed_in(browser.sign_in(), "auditor")
    whoami_url = f"{CONTROLLER_URL}/api/v1/whoami"
    assert browser.send_request("GET", whoami_url)[0] == 200

    other_user.run_json("token revoke user:auditor@example.com --yes")

    for cli in clis:
        cli.assert_failure("hosts", "the sign-in of auditor@example.com was revoked")
    assert browser.send_request("GET", whoami_url)[0] == 401
    assert other_user.run_json("hosts") == []
    assert [entry["by"] for entry in list_audit_entries("token.revoke")] == ["user:sre@example.com"]


if __name__ == "__main__":
    globals()[sys.argv[1]](Provider())
