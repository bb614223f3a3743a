#!/usr/bin/env python3
"""Puts a Candle app on Roctane, and leaves its source alone.

A patch applies only to a crate of its own name, version and source. So each candle-core, candle-nn and
candle-flash-attn that the app builds, renamed or not, gets a facade in the app's `roctane-facades`: a crate with that
name, version and features, which re-exports Roctane's. Its `cuda` feature means the `rocm` device.

The facades cannot lie ready in this repository: cargo refuses a `git` patch that finds several versions of its crate.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

SHIMS = Path(__file__).resolve().parents[1] / "crates/roctane-candle"
FOLDER = "roctane-facades"
HEADING = f"# Candle runs on Roctane, through the facades in {FOLDER}/."
RELEASES = ("0.9.", "0.10.", "0.11.")
# Their candle-transformers does not compile on Roctane's core.
TOO_OLD = ("0.9.0", "0.9.1")
# A fork has any name, so a crate is known by files that only it has.
MARKS = {
    "candle-core": ["src/dummy_cuda_backend.rs"],
    "candle-nn": ["src/var_builder.rs", "src/rotary_emb.rs"],
    "candle-flash-attn": ["src/ffi.rs", "kernels/flash_api.cu"],
}
AS_CUDA = {"cuda", "cudnn", "cutile", "nccl"}
FORWARDED = {"accelerate", "metal", "metal-debug-labels", "mkl"}


class Refusal(Exception):
    """Why the app cannot be ported."""


@dataclass
class Crate:
    """One of Candle's crates, as the app has it."""

    shim: str
    package: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.package['name']}-{self.package['version']}"

    def check(self) -> None:
        if self.package["source"] is None:
            folder = Path(self.package["manifest_path"]).parent
            raise Refusal(f"{self.label} is a copy in {folder}, which no patch reaches; depend on a release instead")
        version = self.package["version"].partition("-")[0]
        if self.package["name"] == self.shim and (version in TOO_OLD or not version.startswith(RELEASES)):
            raise Refusal(f"the app has {self.label}, and Roctane serves Candle 0.9.2 to 0.11; move it to one of those")

    def facade(self, git: str | None, folder: Path) -> str:
        """The manifest of the crate that stands in for it."""
        origin = f"git = {quoted(git)}" if git else f"path = {quoted(os.path.relpath(SHIMS / self.shim, folder))}"
        library = next(target["name"] for target in self.package["targets"] if "lib" in target["kind"])
        # The published candle-flash-attn turns on candle-core's `cuda`.
        always = ["as-cuda"] if self.shim == "candle-flash-attn" else []
        lines = [
            "[package]",
            f"name = {quoted(self.package['name'])}",
            # Requirements ignore the suffix. A lock file needs it to tell a facade from a shim of the same version.
            f'version = "{self.package["version"].partition("+")[0]}+rocm"',
            'edition = "2021"',
            "publish = false",
            f'\n[lib]\nname = {quoted(library)}\npath = "../lib.rs"',
            f'\n[dependencies]\nshim = {{ package = "{self.shim}", {origin}, features = {json.dumps(always)} }}',
            "\n[features]",
        ]
        for name, enables in self.package["features"].items():
            own = [feature for feature in enables if feature in self.package["features"]]
            served = ["shim/as-cuda"] if name in AS_CUDA else [f"shim/{name}"] if name in FORWARDED else []
            lines.append(f"{quoted(name)} = {json.dumps(own + served)}")
        return "\n".join(lines) + "\n"

    def patch(self, number: int) -> str:
        """The table that puts the facade in its place. Its key is free, and two versions must not share one."""
        source = re.sub(r"^(git|registry)\+|[?#].*", "", self.package["source"])
        table = "crates-io" if source.endswith("rust-lang/crates.io-index") else quoted(source)
        fields = f'package = {quoted(self.package["name"])}\npath = "{FOLDER}/{self.label}"'
        return f"[patch.{table}.roctane-{number}]\n{fields}\n"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def cargo(app: Path, *arguments: str) -> str:
    done = subprocess.run(["cargo", *arguments], cwd=app, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise Refusal(f"`cargo {arguments[0]}` failed, for the reason above")
    return done.stdout


def survey(root: Path) -> list[Crate]:
    """The crates to replace, whichever of the app's features are on."""
    metadata = json.loads(cargo(root, "metadata", "--format-version=1", "--all-features"))
    packages = {package["id"]: package for package in metadata["packages"]}
    needs = {node["id"]: node["dependencies"] for node in metadata["resolve"]["nodes"]}
    crates, reached = [], list(metadata["workspace_members"])
    for key in reached:
        folder = Path(packages[key]["manifest_path"]).parent
        shims = [shim for shim, marks in MARKS.items() if all((folder / mark).is_file() for mark in marks)]
        if shims:
            # What only it needs leaves the build with it.
            crates.append(Crate(shims[0], packages[key]))
        else:
            reached.extend([other for other in needs[key] if other not in reached])
    return crates


def read_manifest(root: Path) -> dict[str, Any]:
    """It is empty if Python cannot read it. Cargo takes a newer TOML, and is then its only judge."""
    try:
        return tomllib.loads((root / "Cargo.toml").read_text(encoding="utf-8-sig"))
    except tomllib.TOMLDecodeError:
        return {}


def check_manifest(root: Path) -> None:
    """Refuses what would keep the facades' patches from applying."""
    manifest = read_manifest(root)
    for table in manifest.get("patch", {}).values():
        for key, entry in table.items():
            if (name := entry.get("package", key) if isinstance(entry, dict) else key) in MARKS:
                raise Refusal(f"the app patches {name} already, and patches do not chain; take that one out")
    workspace = manifest.get("workspace", {})
    if FOLDER not in workspace.get("exclude", []) and any(fnmatch(FOLDER, it) for it in workspace.get("members", [])):
        raise Refusal(f'the workspace would take {FOLDER} for a member; give it `exclude = ["{FOLDER}"]`')


def install(root: Path, crates: list[Crate], git: str | None) -> None:
    (root / FOLDER / "lib.rs").write_text("pub use shim::*;\n")
    for crate in crates:
        folder = root / FOLDER / crate.label
        folder.mkdir(exist_ok=True)
        (folder / "Cargo.toml").write_text(crate.facade(git, folder), encoding="utf-8")
    was_readable = bool(read_manifest(root))
    with (root / "Cargo.toml").open("a", encoding="utf-8") as manifest:
        manifest.write(f"\n{HEADING}\n" + "\n".join(crate.patch(number) for number, crate in enumerate(crates, 1)))
    if was_readable and not read_manifest(root):
        raise Refusal("no patch can be added to an inline table; write the app's own as `[patch.crates-io]`")
    cargo(root, "update", *(crate.package["id"] for crate in crates))
    # Cargo only warns of a patch that it did not use.
    if left := survey(root):
        raise Refusal(f"cargo still takes {', '.join(crate.label for crate in left)} from elsewhere")


def port(app: Path, git: str | None) -> None:
    """Ports it wholly, or leaves its manifest and its lock file as they were."""
    root = Path(cargo(app, "locate-project", "--workspace", "--message-format=plain").strip()).parent
    if (root / FOLDER).exists():
        raise Refusal(f"{root / FOLDER} exists; to port the app again, delete that folder and its patches")
    originals = {path: path.read_bytes() for path in (root / "Cargo.toml", root / "Cargo.lock") if path.exists()}
    try:
        crates = survey(root)
        check_manifest(root)
        if not crates:
            raise Refusal("the app builds no Candle to replace")
        for crate in crates:
            crate.check()
        (root / FOLDER).mkdir()
        install(root, crates, git)
    except BaseException:
        if root / "Cargo.lock" not in originals:
            (root / "Cargo.lock").unlink(missing_ok=True)
        for path, content in originals.items():
            path.write_bytes(content)
        shutil.rmtree(root / FOLDER, ignore_errors=True)
        raise
    for crate in crates:
        print(f"{crate.package['name']} {crate.package['version']} is now Roctane's {crate.shim}")
    print("Build with the app's `cuda` feature, or run it with ROCTANE_AS_CUDA=1.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("app", type=Path, nargs="?", default=Path(), help="the app's folder (default: this one)")
    parser.add_argument("--git", metavar="URL", help="take Roctane from this repository, and not from this checkout")
    arguments = parser.parse_args()
    try:
        port(arguments.app, arguments.git)
    except (Refusal, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
