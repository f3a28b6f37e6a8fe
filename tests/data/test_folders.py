import json
import os
import shutil
import struct
from unittest.mock import Mock

import pytest
from checkouts import code, commit, git, needs_git, write_files

from tokenloom import DatasetFactory, RecipeError
from tokenloom.errors import DataError
from tokenloom.tasks.data import folders


def dataset(pattern, kind="repository", **more):
    return DatasetFactory.create_dataset(
        {"mode": "pretrain", "kind": kind, "dataset": {"folders": str(pattern), **more}}
    )


def read(pattern, **more):
    """Each repository's files, as their content or else the reason why they have none."""
    return {
        each.name: {file.path: getattr(file.fields, "reason", file.content) for file in each.files()}
        for each in dataset(pattern, **more)
    }


@needs_git
def test_a_checkout_gives_its_tracked_files_as_they_are_now(tmp_path):
    checkout = commit(
        tmp_path / "one", {".gitignore": ".env\nbuild/\n", "a.py": "old", "src/b.py": "b", "gone.py": "x"}
    )
    write_files(checkout, {".env": "SECRET", "build/c.py": "c", "untracked.py": "u", "a.py": "new"})
    (checkout / "gone.py").unlink()
    tracked = {".gitignore": ".env\nbuild/\n", "a.py": "new", "gone.py": "tracked but absent", "src/b.py": "b"}
    assert read(checkout) == read(tmp_path / "*") == {"one": tracked}
    assert read(tmp_path) == {tmp_path.name: {f"one/{path}": content for path, content in tracked.items()}}
    write_files(checkout, {"src/untracked.py": "u"})
    assert read(checkout / "src") == {"src": {"b.py": "b"}}
    assert read(checkout / "build") == {"build": {"c.py": "c"}}  # named outright, and git has nothing there


@needs_git
@pytest.mark.parametrize("rule", ["private/", "/private", "private/*", "pri*", "/*\n!/src\n!/.gitignore"])
def test_a_wildcard_skips_and_counts_a_folder_that_git_ignores(tmp_path, rule):
    project = commit(tmp_path / "project", {".gitignore": rule, "src/lib/a.py": "a"})
    write_files(project, {"private/lib/b.py": "b"})
    skipped = {".": "ignored by git"}
    assert read(project / "*") == {"private": skipped, "src": {"lib/a.py": "a"}}
    assert read(project / "*/lib")["private/lib"] == read(project / "*/*")["private/lib"] == skipped
    assert [each.text for each in dataset(project / "*", "text")] == ["", "a"]
    assert "1 ignored folder will not be read: private." in next(dataset(project / "*").reader.left_out())
    assert read(project / "private") == {"private": {"lib/b.py": "b"}}
    assert read(project / "private/*") == {"lib": {"b.py": "b"}}
    assert read(project / "*", edition=1)["private"] == {"lib/b.py": "b"}


def test_a_file_is_read_in_the_encoding_that_it_declares(tmp_path):
    texts = {"latin-1.py": "# coding: latin-1\na = 'größe'\n", "koi8-r.py": "# Я\n# -*- coding: koi8-r -*-\n"}
    wrong = {f"{name}.py": f"# coding: {name}\n\xff".encode("latin-1") for name in ("ascii", "hex", "unknown")}
    write_files(tmp_path, {name: text.encode(name[:-3]) for name, text in texts.items()} | wrong)
    assert read(tmp_path)[tmp_path.name] == texts | dict.fromkeys(wrong, "not Unicode")
    assert set(read(tmp_path, edition=1)[tmp_path.name].values()) == {"not Unicode"}
    prose = {"a.md": "# Huffman coding: größe\n"}
    assert read(write_files(tmp_path / "prose", prose)) == {"prose": prose}


def test_a_notebook_gives_its_cells_and_pointers_and_token_ids_give_nothing(tmp_path):
    picture = "A" * 300
    cells = [
        {"cell_type": "markdown", "metadata": {}, "source": ["# Plot\n", f"![](data:image/png;base64,{picture})"]},
        {"cell_type": "code", "metadata": {}, "source": "plot(1)", "outputs": [{"data": {"image/png": picture}}]},
    ]
    notebook = {"nbformat": 4, "metadata": {"language_info": {"name": "python"}}, "cells": cells}
    files = {
        "a.ipynb": json.dumps(notebook),
        "b.ipynb": "[]",
        "big.csv": f"version https://git-lfs.github.com/spec/v1\r\noid sha256:{'0' * 64}\r\nsize 9\r\n",
        "ids.bin": struct.pack("<3H", 72, 4000, 301),
    }
    assert list(read(write_files(tmp_path, files))[tmp_path.name].values()) == [
        "# Plot\n![]()\n\n```python\nplot(1)\n```\n",
        "broken notebook",
        "pointer to a large file",
        "binary file",
    ]
    released = list(read(tmp_path, edition=1)[tmp_path.name].values())
    assert released == [files["a.ipynb"], "[]", files["big.csv"].replace("\r", ""), files["ids.bin"].decode("utf-16")]


def test_many_folders_of_texts_are_each_listed_once_in_whatever_order_they_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "GROUP_BYTES", 1)
    monkeypatch.setattr(folders, "_paths", listings := Mock(wraps=folders._paths))
    write_files(tmp_path, {f"{number}/{name}.md": name for number in range(12) for name in "abc"})
    found = dataset(tmp_path / "*", "text")
    units = [unit for file in sorted(found.files(), key=lambda file: file.version) for unit in found.units(file, 1)]
    assert (sum(len(list(found.examples(unit))) for unit in units), listings.call_count) == (36, 12)


@needs_git
def test_neither_the_callers_repository_nor_a_checkouts_own_settings_play_a_part(tmp_path, monkeypatch):
    other, checkout = commit(tmp_path / "other", {"o.py": "o"}), commit(tmp_path / "one", {"a.py": "a"})
    git(checkout, "config", "core.fsmonitor", f"touch {tmp_path}/ran; false")
    monkeypatch.setenv("GIT_DIR", str(other / ".git"))
    assert read(checkout) == {"one": {"a.py": "a"}}
    assert not (tmp_path / "ran").exists()


def test_what_is_not_text_is_named_and_no_link_is_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MAX_FILE_BYTES", 100)
    outside = write_files(tmp_path / "outside", {"private.txt": "private"})
    files = {"a.py": "a", "logo.png": b"\x89PNG\r\n\x1a\n\0\0", "old.txt": "größe".encode("latin-1"), "big": "x" * 101}
    folder = write_files(tmp_path / "plain", files | {".env": "hidden", ".venv/b.py": "hidden", "zeros": bytes(8)})
    (folder / "file").symlink_to(outside / "private.txt")
    (folder / "folder").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    assert read(folder)["plain"] == {
        "a.py": "a",
        "big": "too large",
        "file": "link",
        "folder": "link",
        "logo.png": "binary file",
        "old.txt": "not Unicode",
        "pipe": "special file",
        "zeros": "binary file",
    }


@needs_git
def test_a_tracked_folder_that_became_a_link_is_not_followed(tmp_path):
    checkout = commit(tmp_path / "one", {"src/a.py": "a"})
    shutil.rmtree(checkout / "src")
    (checkout / "src").symlink_to(write_files(tmp_path / "outside", {"a.py": "private"}))
    assert read(checkout) == {"one": {"src/a.py": "link"}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_an_editor_saved_it(tmp_path, encoding, line_end):
    text = "# Größe\n\nx = '中文'\n"
    (page,) = dataset(write_files(tmp_path / "d", {"a.py": text.replace("\n", line_end).encode(encoding)}), "text")
    assert (page.name, page.text, page.fields["language"]) == ("d/a.py", text, "Python")


def test_files_are_labelled_with_their_language_and_as_vendored_or_generated(tmp_path):
    files = {
        "run": "#!/bin/sh\nls\n",
        "node_modules/x/index.js": "let x = 1;\n",
        "api.pb.go": "// Code generated by protoc-gen-go. DO NOT EDIT.\n\npackage api\n",
        "README.md": "# Title\n",
    }
    (repository,) = dataset(write_files(tmp_path, files))
    labels = {
        each.path: [each.fields[key] for key in ("language", "is_vendor", "is_generated")]
        for each in repository.files()
    }
    assert labels == {
        "run": ["Shell", False, False],
        "node_modules/x/index.js": ["JavaScript", True, True],
        "api.pb.go": ["Go", False, True],
        "README.md": ["Markdown", False, False],
    }


def test_a_repository_is_named_from_the_first_wildcard_and_read_once(tmp_path):
    home = write_files(tmp_path / "[my] code", {"org/a/src/x.py": "x", "org/b#1/y.py": "y", "README": "r"})
    escaped = str(home).replace("[", "[[]")
    assert list(read(f"{escaped}/*/*")) == ["org/a", "org/b#1"]
    assert list(read(f"{escaped}/org/*/")) == ["a", "b#1"]
    assert list(read(f"{escaped}/org/**")) == ["org"]
    assert list(read(home / "org/a")) == ["a"]
    assert [page.name for page in dataset(f"{escaped}/org/*", "text")] == ["a/src/x.py", "b#1/y.py"]


def test_a_name_that_is_not_utf8_is_still_read(tmp_path):
    write_files(tmp_path / "d", {os.fsdecode(b"caf\xe9.py"): "x"})
    assert read(tmp_path / "d") == {"d": {"caf\ufffd.py": "x"}}


def test_a_version_follows_the_content_and_one_changed_text_changes_one_group(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "GROUP_BYTES", 2000)
    folder = write_files(tmp_path, {f"{number}.md": code(number) for number in range(40)})
    before, times = dataset(folder, "text").files(), (folder / "7.md").stat()
    assert len(before) > 8 and len(list(dataset(folder, "text"))) == 40
    os.utime(folder / "7.md", (1, 1))
    assert dataset(folder, "text").files() == before
    (folder / "7.md").write_text(code(7).swapcase())
    os.utime(folder / "7.md", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert len(set(dataset(folder, "text").files()) - set(before)) == 1


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path):
    (repository,) = dataset(write_files(tmp_path, {"a.py": "one"}))
    (tmp_path / "a.py").write_text("two")
    with pytest.raises(DataError, match=r"a\.py changed or vanished after it was listed"):
        list(repository.files())


def test_a_glob_without_folders_is_refused(tmp_path):
    write_files(tmp_path, {"a.md": "a"})
    with pytest.raises(DataError, match=r"none/\* matches nothing\. Give `dataset\.folders` a glob of folders"):
        read(tmp_path / "none/*")
    with pytest.raises(DataError, match=r"matches only files, such as a\.md"):
        read(tmp_path / "*.md")
    with pytest.raises(RecipeError, match="sft needs records"):
        DatasetFactory.create_dataset({"mode": "sft", "dataset": {"folders": str(tmp_path)}})


def test_an_unreadable_file_is_named_or_else_counted(tmp_path, monkeypatch):
    def refuse(path, real=folders._read):  # no permission stops root
        if path.endswith("b.py"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(folders, "_read", refuse)
    folder = write_files(tmp_path / "d", {"a.py": "a", "b.py": "b"})
    with pytest.raises(DataError, match=r"d/b\.py cannot be read: Permission denied\. .*skip_bad_records"):
        read(folder)
    assert read(folder, skip_bad_records=True) == {"d": {"a.py": "a", "b.py": "unreadable file"}}


@needs_git
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / ".git/index").write_bytes(b"garbage" * 20), "git cannot list .*index"),
        (lambda folder: (folder / ".git/HEAD").unlink(), "git cannot list .*not a git repository"),
        (lambda folder: (folder / ".git/index").unlink(), "git tracks none"),
        (lambda folder: shutil.move(shutil.move(folder / ".git", folder / "x"), folder / "y"), "y: this is a bare git"),
    ],
)
def test_a_broken_checkout_is_named_or_else_counted(tmp_path, damage, message):
    commit(tmp_path, {"README": "The checkout around them must not answer instead."})
    commit(tmp_path / "repos/good", {"a.py": "a"})
    damage(commit(tmp_path / "repos/bad", {"b.py": "b"}))
    with pytest.raises(DataError, match=f"repos/bad: {message}"):
        read(tmp_path / "repos/*")
    skipping = dataset(tmp_path / "repos/*", skip_bad_records=True)
    assert ([each.name for each in skipping], skipping.skipped) == (["good"], {"broken checkout": 1})


@needs_git
def test_a_checkout_without_git_says_to_install_it(tmp_path, monkeypatch):
    commit(tmp_path, {"a.py": "a"})
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RecipeError, match="Install git"):
        read(tmp_path)
