"""A web app under OpenTelemetry's agent, a receiver for its spans, and the APM switch for both.

    real_agent.py receive|serve|is_on|off|on APP_PORT RECEIVER_PORT

Its files are in the current folder.
"""

import http.client
import http.server
import os
import pathlib
import signal
import socket
import subprocess
import sys
import time

action, app_port, receiver_port = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
spans, pid_file = pathlib.Path("spans"), pathlib.Path("app.pid")


class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with spans.open("ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()


def serve():
    import flask
    from opentelemetry import trace

    app = flask.Flask("web")
    app.add_url_rule("/", "home", lambda: "hello")
    app.add_url_rule("/flush", "flush", lambda: str(trace.get_tracer_provider().force_flush()))
    # With one thread, a request's span has ended before the next request is served.
    app.run("127.0.0.1", app_port, threaded=False)


def get(path, headers):
    connection = http.client.HTTPConnection("127.0.0.1", app_port)
    connection.request("GET", path, headers=headers)
    connection.getresponse().read()


def is_on():
    """Whether the span of a new request reaches the receiver."""
    trace_id = os.urandom(16)
    try:
        get("/", {"traceparent": f"00-{trace_id.hex()}-{os.urandom(8).hex()}-01"})
        get("/flush", {})
    except (OSError, http.client.HTTPException):
        sys.exit(2)
    sys.exit(0 if spans.exists() and trace_id in spans.read_bytes() else 1)


def wait_until_listening(wanted):
    while True:
        with socket.socket() as probe:
            if (probe.connect_ex(("127.0.0.1", app_port)) == 0) == wanted:
                return
        time.sleep(0.05)


def restart(disabled):
    if pid_file.exists():
        os.kill(int(pid_file.read_text()), signal.SIGKILL)
        pid_file.unlink()
        wait_until_listening(False)
    environment = {
        "PATH": os.path.dirname(sys.executable),
        "OTEL_SDK_DISABLED": str(disabled).lower(),
        "OTEL_SERVICE_NAME": "web",
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_METRICS_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver_port}",
    }
    command = ["opentelemetry-instrument", "python", __file__, "serve", *sys.argv[2:]]
    pid_file.write_text(str(subprocess.Popen(command, env=environment).pid))
    wait_until_listening(True)


if action == "receive":
    http.server.HTTPServer(("127.0.0.1", receiver_port), Receiver).serve_forever()
elif action == "serve":
    serve()
elif action == "is_on":
    is_on()
else:
    restart(disabled=action == "off")
