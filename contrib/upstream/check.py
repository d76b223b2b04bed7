"""Apply the patches to laplace-torch in build/upstream/, and check them. See README.md here."""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
from collections import Counter
from importlib.metadata import distributions
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
SCRATCH = ROOT / "build" / "upstream"
# The source distributions of 0.3 to 0.5.1 hold no tests.
CODE, TESTS = "0.5.1", "0.2.3"
SHA256 = {
    CODE: "c6f88d0a3080a782a5810de1de2641fcecf60d6a19944ba2cbe2bded5efddf06",
    TESTS: "c0dc635e4cdd597d149677f51cfc5d91799fbf8251c0714025c675e9d9633451",
}
FOR_ITS_TESTS = ["asdfghjkl==0.1a5", "pytest-mock==3.17.0"]
LIKELIHOOD, HOOKS = "natural-likelihood", "registration-hooks"
PYTEST = ["-m", "pytest", "-q", "--disable-warnings", "-p", "no:cacheprovider"]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def source(version):
    """Return the folder of a freshly unpacked source distribution."""
    archive = SCRATCH / f"laplace_torch-{version}.tar.gz"
    if not archive.exists():
        options = "--no-deps", "--no-binary", "laplace-torch", "--dest", SCRATCH
        pip("download", *options, f"laplace-torch=={version}")
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256[version]:
        sys.exit(f"{archive} is not the release that the patches are for. Delete it and try again.")
    folder = SCRATCH / f"laplace_torch-{version}"
    shutil.rmtree(folder, ignore_errors=True)
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4 on.
        tar.extractall(SCRATCH)
    return folder


def host(*patches):
    """Return a fresh copy of the host with the patches applied, in order and without fuzz."""
    folder = SCRATCH / ("+".join(patches) or "unpatched")
    shutil.rmtree(folder, ignore_errors=True)
    source(CODE).rename(folder)
    for name in patches:
        options = "-p1", "-F0", "-s", "-f", "--no-backup-if-mismatch"
        subprocess.run(["patch", *options, "-i", HERE / f"{name}.patch"], cwd=folder, check=True)
    return folder


def python(folder, *arguments, path=(), cwd=None, **options):
    """Run Python with the host in ``folder`` in front of the installed one."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [folder, HERE, *path])),
        "OMP_NUM_THREADS": "1",
    }
    options |= {"cwd": cwd or folder, "env": environment}
    where = "import importlib.util as u; print(u.find_spec('laplace').origin)"
    found = subprocess.check_output(
        [sys.executable, "-c", where], cwd=options["cwd"], env=environment, text=True
    )
    if not Path(found.strip()).is_relative_to(folder):
        sys.exit(f"Python imports {found.strip()}, not the copy in {folder}.")
    return subprocess.run([sys.executable, *arguments], **options).returncode


def test_packages():
    """Return the folder with the packages that only the host's tests need."""
    folder = SCRATCH / "packages"
    if not folder.exists():
        pip("install", "--no-deps", "--target", folder, *FOR_ITS_TESTS)
    return folder


def check_patches(_):
    """The patches apply alone and in either order, and pass their tests and examples."""
    both, reverse = host(LIKELIHOOD, HOOKS), host(HOOKS, LIKELIHOOD)
    failed = subprocess.run(["diff", "-r", both, reverse]).returncode
    for folder in host(LIKELIHOOD), host(HOOKS), both:
        print(folder.name, flush=True)
        failed |= python(folder, *PYTEST, path=[test_packages()])
    for name in LIKELIHOOD, HOOKS:
        (example,) = re.findall("```python(.*?)```", (HERE / f"{name}.md").read_text("utf-8"), re.S)
        failed |= python(host(name), "-c", example)
    failed |= python(both, "examples/natural_likelihood_example.py")
    for command in ["check"], ["format", "--check"]:  # Under the host's own settings.
        folders = "laplace", "tests", "examples"
        failed |= python(both, "-m", "ruff", *command, "--no-respect-gitignore", *folders)
    return not failed


def check_reference(_):
    """The patched host agrees with tests/reference.py, and its kron with the plugin's."""
    return not python(host(LIKELIHOOD), HERE / "against_reference.py", path=[ROOT / "tests"])


def check_plugin(_):
    """The plugin's host tests and the README pass on each patch, and through the hooks alone."""
    readme = "tests/test_manual.py::test_every_code_block_runs_and_prints_what_is_shown[README.md]"
    tests = [*PYTEST, "tests/host", readme]
    hooks_alone = ["-p", "through_hooks", "--ignore", "tests/host/test_registration.py"]
    failed = 0
    for patches, more in (
        ([LIKELIHOOD], []),
        ([HOOKS], []),
        ([LIKELIHOOD, HOOKS], []),
        ([HOOKS], hooks_alone),
    ):
        folder = host(*patches)
        print(folder.name, "(hooks in place of wrappers)" if more else "", flush=True)
        failed |= python(folder, *tests, *more, cwd=ROOT)
    return not failed


def outcomes(folder, one_in, report):
    """Return each test's outcome from ``report``, after running the host's tests if it is new."""
    if not report.exists():
        shutil.rmtree(folder / "tests", ignore_errors=True)
        (source(TESTS) / "tests").rename(folder / "tests")
        partial, log = report.with_suffix(".partial"), report.with_suffix(".log")
        print(f"{folder.name}: writing {log}", flush=True)
        arguments = "-p", "sampling", f"--one-in={one_in}", f"--junitxml={partial}", "--tb=line"
        with log.open("w") as file:
            status = python(folder, *PYTEST, *arguments, path=[test_packages()], stdout=file)
        if status not in (0, 1):  # 1 is for failed tests; anything else, for an unfinished run.
            sys.exit(f"pytest ended with status {status}. See {log}.")
        partial.rename(report)
    return {
        f"{case.get('classname')}::{case.get('name')}": next((c.tag for c in case), "passed")
        for case in ElementTree.parse(report).iter("testcase")
    }


def outcomes_before(one_in):
    """Return the unpatched host's outcomes, which are kept until the environment changes."""
    installed = sorted(f"{found.name} {found.version}" for found in distributions())
    key = repr((sys.version, installed, FOR_ITS_TESTS, (HERE / "sampling.py").read_text("utf-8")))
    digest = hashlib.sha256(key.encode()).hexdigest()[:12]
    return outcomes(host(), one_in, SCRATCH / f"before-{one_in}-{digest}.xml")


def check_host(one_in):
    """The host's own tests have the same outcomes before and after both patches."""
    before, report = outcomes_before(one_in), SCRATCH / "after.xml"
    report.unlink(missing_ok=True)
    after = outcomes(host(LIKELIHOOD, HOOKS), one_in, report)
    print(f"before: {dict(Counter(before.values()))}\nafter:  {dict(Counter(after.values()))}")
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            print(f"{name}: {before.get(name)} before, {after.get(name)} after")
    return before == after and "passed" in before.values()


CHECKS = {
    "patches": check_patches,
    "reference": check_reference,
    "plugin": check_plugin,
    "host": check_host,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--one-in", type=int, default=1, help="sample the host's own tests")
    options = parser.parse_args()
    if options.one_in < 1:
        parser.error("--one-in must be at least 1")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in options.only:
        print(f"\n== {name}: {CHECKS[name].__doc__}", flush=True)
        if not CHECKS[name](options.one_in):
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")
    print(f"\nPassed: {', '.join(options.only)}")


if __name__ == "__main__":
    main()
