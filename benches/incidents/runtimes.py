"""Builds each runtime's service into a cache, and constructs its command line.

Invariant: a service has the same app name on every host, and `alias` as an additional name. A worker's
`apps` policy lists only its host's alias.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLS = Path.home() / ".cache" / "fleetcap-tests"
SOURCES = Path(__file__).resolve().with_name("services")
RUNTIMES = ("dotnet10", "dotnet8", "java25", "java17", "go", "python", "native")
DOTNET = {"dotnet10": TOOLS / "dotnet/lib/dotnet/dotnet", "dotnet8": TOOLS / "dotnet8/lib/dotnet/dotnet"}
JAVA = {"java25": TOOLS / "jdk25/lib/jvm/bin/java", "java17": Path("/usr/bin/java")}
COMPILE_CPP = "g++ -std=c++20 -O2 -g -fno-omit-frame-pointer -pthread"
BUILD_SCRIPTS = {
    **{name: f"'{path}' build -c Release -o out --disable-build-servers" for name, path in DOTNET.items()},
    "java": "javac --release 17 -d classes billing/*.java && jar cfe billing.jar billing.Main -C classes .",
    "go": "go build -buildvcs=false -o gateway .",
    "python": "true",
    "native": f"{COMPILE_CPP} -o mediad mediad.cpp && {COMPILE_CPP} -o logpack logpack.cpp",
}
BUILD_ENVIRONMENT = {
    "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
    "DOTNET_GENERATE_ASPNET_CERTIFICATE": "false",
    "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
}
Command = list[str | Path]


def build_service(runtime: str) -> Path:
    """Returns the directory of the built service, which is cached by the hash of its sources."""
    language = runtime.rstrip("0123456789")
    target = runtime if runtime in BUILD_SCRIPTS else language
    digest = hashlib.sha256(BUILD_SCRIPTS[target].encode())
    for path in sorted((SOURCES / language).rglob("*")):
        if path.is_file():
            digest.update(path.read_bytes())
    directory = TOOLS / "incidents" / f"{target}-{digest.hexdigest()[:12]}"
    if not directory.exists():
        directory.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            staging_directory = shutil.copytree(SOURCES / language, Path(temporary_directory, language))
            result = subprocess.run(
                ["sh", "-c", BUILD_SCRIPTS[target]],
                cwd=staging_directory,
                env=os.environ | BUILD_ENVIRONMENT,
                capture_output=True,
                text=True,
                check=False,
            )
            if result.returncode != 0:
                sys.exit(f"building the {target} service failed:\n{result.stdout}{result.stderr}")
            staging_directory.rename(directory)
    return directory


def create_service_command(runtime: str, alias: str, host_directory: Path, port: int) -> Command:
    build_directory = build_service(runtime)

    def create_link(target: Path, suffix: str = "") -> Path:
        link = host_directory / f"{alias}{suffix}"
        link.unlink(missing_ok=True)
        link.symlink_to(target)
        return link

    if runtime in DOTNET:
        return [create_link(DOTNET[runtime]), build_directory / "out/Orders.dll", "--contentRoot", host_directory]
    if runtime in JAVA:
        return [JAVA[runtime], "-Xmx512m", "-jar", create_link(build_directory / "billing.jar", ".jar")]
    if runtime == "python":
        launcher = create_link(TOOLS / "gunicorn/bin/gunicorn", ".py")
        options = f"--bind 127.0.0.1:{port} --threads 16 --keep-alive 300 storefront:app".split()
        return [TOOLS / "gunicorn/bin/python", launcher, "--chdir", build_directory, *options]
    return create_titled_command(alias, build_directory / ("gateway" if runtime == "go" else "mediad"))


def create_titled_command(title: str, *command: str | Path) -> Command:
    """Returns a command that runs `command` with `title` as argv[0]."""
    return ["bash", "-c", 'exec -a "$0" "$@"', title, *command]
