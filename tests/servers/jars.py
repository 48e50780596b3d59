"""Download the servers' jars with Maven, once per machine."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "funnelstream-servers"

_ARTIFACTS = {
    "kafka": [
        "org.apache.kafka:kafka_2.13:4.4.0",
        "org.slf4j:slf4j-api:2.0.20",
        "org.slf4j:slf4j-simple:2.0.20",
    ],
    "cassandra": ["org.apache.cassandra:cassandra-all:5.0.9"],
}
# Cassandra's own artifact takes its dependency versions from this POM.
_BILLS_OF_MATERIALS = {"cassandra": ["org.apache.cassandra:cassandra-parent:5.0.9"]}
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"


def find_missing_tools():
    """Return the programs that the servers need and that are not installed."""
    needs_maven = not all((CACHE_DIRECTORY / server / "complete").exists() for server in _ARTIFACTS)
    missing = [tool for tool in ["java", *["mvn"] * needs_maven] if not shutil.which(tool)]
    return missing if find_java_17() else [*missing, "Java 17 for Cassandra (set JAVA17_HOME)"]


def find_java_17():
    """Return the path of Java 17, the latest that Cassandra 5.0 supports, or None."""
    java_home = os.environ.get("JAVA17_HOME")
    homes = [Path(java_home)] if java_home else sorted(Path("/usr/lib/jvm").glob("*-17-*"))
    return next((java for home in homes if (java := home / "bin" / "java").exists()), None)


def fetch_jars(server):
    """Download the jars of `server` if necessary, and return their directory."""
    directory = CACHE_DIRECTORY / server
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "complete").exists():
            (directory / "pom.xml").write_text(_build_pom(server))
            copy_jars(directory / "pom.xml", directory)
            (directory / "complete").touch()
    return directory


def copy_jars(pom, directory, *extra_options):
    options = ["--batch-mode", "--quiet", "-DincludeScope=runtime", f"-DoutputDirectory={directory}"]
    subprocess.run(["mvn", "--file", pom, *options, *extra_options, _COPY_JARS], check=True)


def _build_pom(server):
    versions = _format_dependencies(
        _BILLS_OF_MATERIALS.get(server, []), "<type>pom</type><scope>import</scope>"
    )
    return (
        f"<project><modelVersion>4.0.0</modelVersion>{_format_coordinates(f'funnelstream:{server}:0')}"
        f"<dependencyManagement>{versions}</dependencyManagement>{_format_dependencies(_ARTIFACTS[server])}</project>"
    )


def _format_dependencies(artifacts, extra=""):
    elements = "".join(
        f"<dependency>{_format_coordinates(artifact)}{extra}</dependency>" for artifact in artifacts
    )
    return f"<dependencies>{elements}</dependencies>"


def _format_coordinates(artifact):
    group, name, version = artifact.split(":")
    return f"<groupId>{group}</groupId><artifactId>{name}</artifactId><version>{version}</version>"
