"""Programs from conda-forge and jars from Maven Central, fetched once into a cache."""

import asyncio
import functools
import os
import re
import shutil
import ssl
import subprocess
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock
lazy import rattler

from tailbox.errors import TailboxError, format_one_line
from tailbox_cli.stack import definition
from tailbox_cli.stack.progress import ProgressCallback, ignore_progress

_JAVA_VERSION = 25
_LOG4J_VERSION = "2.26.1"
_COPY_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"

# Java reads no PEM bundle, so this turns one into a trust store.
_TRUST_PROGRAM = """
void main(String[] paths) throws Exception {
    var store = KeyStore.getInstance("JKS");
    store.load(null, null);
    var bundle = new FileInputStream(paths[0]);
    for (var issuer : CertificateFactory.getInstance("X.509").generateCertificates(bundle))
        store.setCertificateEntry("issuer" + store.size(), issuer);
    try (var out = new FileOutputStream(paths[1])) { store.store(out, "public".toCharArray()); }
}
"""


def is_root() -> bool:
    return os.geteuid() == 0


def get_cache_directory() -> Path:
    # Under root, PostgreSQL runs as `nobody`, who cannot enter root's home.
    default = platformdirs.site_cache_path("tailbox") if is_root() else platformdirs.user_cache_path("tailbox")
    return Path(os.environ.get("TAILBOX_CACHE_DIR") or default).expanduser().resolve()


def _fetch_once(name: str, description: str, fetch: Callable[[Path], None], on_progress: ProgressCallback) -> Path:
    """Return the cache directory `name`, after calling `fetch` under a file lock unless it is complete."""
    directory = get_cache_directory() / name
    complete = directory / ".complete"
    if not complete.exists():
        previous_mask = os.umask(0o022)
        try:
            directory.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(directory.parent / f"{name}.lock"):
                if not complete.exists():
                    shutil.rmtree(directory, ignore_errors=True)
                    directory.mkdir()
                    on_progress(f"Downloading {description}")
                    fetch(directory)
                    complete.touch()
        finally:
            os.umask(previous_mask)
    return directory


def install_conda_package(spec: str, on_progress: ProgressCallback = ignore_progress) -> Path:
    """The bin directory of an environment that holds the package."""

    async def install(directory: Path) -> None:
        downloads = get_cache_directory() / "conda"
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            directory,
            cache_dir=downloads / "packages",
            show_progress=False,
            execute_link_scripts=False,
        )

    def fetch(directory: Path) -> None:
        try:
            asyncio.run(install(directory))
        except Exception as error:
            raise TailboxError(
                f"Cannot install {spec} from conda-forge: {format_one_line(error)}. "
                "Check the network, and run this again."
            ) from None

    return (
        _fetch_once(re.sub(r"[^\w.]+", "-", spec).strip("-."), f"{spec} from conda-forge", fetch, on_progress) / "bin"
    )


def install_postgres(version: str | None = None, on_progress: ProgressCallback = ignore_progress) -> Path:
    return install_conda_package(f"postgresql={version or definition.get_version('postgres')}", on_progress)


@functools.cache
def _find_system_java() -> Path | None:
    if java := shutil.which("java"):
        report = subprocess.run([java, "-XshowSettings:properties", "-version"], capture_output=True, text=True).stderr
        properties = dict(re.findall(r"java\.(home|specification\.version) = (.*)", report))
        if float(properties.get("specification.version", 0)) >= _JAVA_VERSION:
            return Path(properties["home"])
    return None


def install_java(on_progress: ProgressCallback = ignore_progress) -> Path:
    """The home directory of the system's JDK if it is recent enough, or else of a downloaded one."""
    return _find_system_java() or install_conda_package(f"openjdk={_JAVA_VERSION}", on_progress).parent / "lib/jvm"


def _build_trust_options(directory: Path) -> list[str]:
    """A downloaded JDK knows nothing of the issuers that this machine trusts, such as a company proxy's."""
    bundle = ssl.get_default_verify_paths().cafile
    if not bundle or not install_java().is_relative_to(get_cache_directory()):
        return []
    program, store = directory / "Trust.java", directory / "trust.jks"
    program.write_text(_TRUST_PROGRAM)
    if subprocess.run([install_java() / "bin/java", program, bundle, store], capture_output=True).returncode:
        raise TailboxError(f"Java cannot read the certificates in {bundle}. Check SSL_CERT_FILE.")
    return [f"-Djavax.net.ssl.trustStore={store}"]


def _fetch_jars(name: str, artifacts: list[str], on_progress: ProgressCallback, *options: str) -> Path:
    def fetch(directory: Path) -> None:
        entry = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
        (directory / "pom.xml").write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>tailbox</groupId><artifactId>jars</artifactId>"
            "<version>1</version><packaging>pom</packaging><dependencies>"
            f"{''.join(entry.format(*artifact.split(':')) for artifact in artifacts)}</dependencies></project>"
        )
        maven = shutil.which("mvn") or install_conda_package("maven", on_progress) / "mvn"
        output = f"-DoutputDirectory={directory / 'jars' / name}"
        command = [
            maven,
            "--batch-mode",
            _COPY_GOAL,
            "-DincludeScope=runtime",
            output,
            *options,
            *_build_trust_options(directory),
        ]
        log = directory.parent / "maven.log"
        with log.open("wb") as out:
            environment = {**os.environ, "JAVA_HOME": str(install_java())}
            if subprocess.run(command, cwd=directory, env=environment, stdout=out, stderr=out).returncode:
                raise TailboxError(f"Maven could not fetch {name}. See {log}, and run this again.")

    return _fetch_once(name, f"{name} from Maven Central", fetch, on_progress) / "jars" / name


def install_kafka(on_progress: ProgressCallback = ignore_progress) -> Path:
    version = definition.get_version("kafka")
    kafka = [f"org.apache.kafka:{name}:{version}" for name in ("kafka_2.13", "connect-runtime")]
    logging = [f"org.apache.logging.log4j:{name}:{_LOG4J_VERSION}" for name in ("log4j-core", "log4j-slf4j-impl")]
    return _fetch_jars(f"kafka-{version}", kafka + logging, on_progress)


def install_debezium(on_progress: ProgressCallback = ignore_progress) -> Path:
    """The directory for Connect's plugin.path."""
    version = definition.get_version("connect")
    # The worker brings these itself, and a second copy inside a plugin breaks class loading.
    provided = "org.apache.kafka,org.slf4j,jakarta.ws.rs,org.xerial.snappy,com.github.luben,at.yawk.lz4"
    artifact = f"io.debezium:debezium-connector-postgres:{version}"
    return _fetch_jars(f"debezium-{version}", [artifact], on_progress, f"-DexcludeGroupIds={provided}").parent
