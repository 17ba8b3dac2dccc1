"""The cache of `npumat emulate`, with a quick stand-in for the compiler."""

import os
import shutil
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from npumat import UnavailableError

if sys.platform != "linux":
    pytest.skip("librknnrt.so is for Linux", allow_module_level=True)

from emu._dropin.cache import cached_folder

FILES = ("a.so", "b.so")


@pytest.fixture(autouse=True)
def account(tmp_path, monkeypatch):
    """A user whose home is tmp_path, and who shares a group with others."""
    user = SimpleNamespace(pw_name="me", pw_gid=os.getegid(), pw_dir=str(tmp_path))
    group = SimpleNamespace(gr_name="staff", gr_mem=[])
    account = SimpleNamespace(user=user, group=group, users=[user])
    monkeypatch.setattr("pwd.getpwuid", lambda _: user)
    monkeypatch.setattr("pwd.getpwall", lambda: account.users)
    monkeypatch.setattr("grp.getgrgid", lambda _: group)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return account


def build(work, folder):
    for name in FILES:
        (work / name).write_text(f"{name} for {folder}")


def get(builder=build):
    """The folder, having checked what a loader would find there."""
    folder = cached_folder("chip", "recipe", FILES, builder)
    assert sorted(os.listdir(folder)) == list(FILES)
    for path in folder, *folder.iterdir():
        assert (path.lstat().st_mode & 0o022, path.lstat().st_uid) == (0, os.geteuid())
        assert path == folder or path.read_bytes().startswith(f"{path.name} for {folder}".encode())
    return folder


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.lchown(path, 4711, -1)


def move_and_link(path):
    path.symlink_to(path.rename(path.parents[2] / "elsewhere"))


DAMAGE = {
    "truncated": lambda file: os.truncate(file, file.stat().st_size - 40),
    "emptied": lambda file: os.truncate(file, 0),
    "garbage": lambda file: file.write_bytes(b"x" * file.stat().st_size),
    "missing": lambda file: file.unlink(),
    "swapped": lambda file: shutil.copy(file.with_name("b.so"), file),
    "a pipe": lambda file: (file.unlink(), os.mkfifo(file)),
    "an extra file": lambda file: file.with_name("libc.so.6").touch(),
    "a file for the folder": lambda file: (shutil.rmtree(file.parent), file.parent.touch()),
    "a writable file": lambda file: file.chmod(0o757),
    "a group's file": lambda file: file.chmod(0o775),
    "a writable folder": lambda file: file.parent.chmod(0o1777),
    "another's file": give_away,
    "another's folder": lambda file: give_away(file.parent),
    "a linked file": move_and_link,
    "a linked folder": lambda file: move_and_link(file.parent),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_is_damaged_or_exposed_is_built_again(damage):
    folder = get()
    DAMAGE[damage](folder / "a.so")
    assert get() == folder == get(builder=None)
    assert os.listdir(folder.parent) == [folder.name]


def test_a_moved_cache_is_built_again(tmp_path, monkeypatch):
    get()
    monkeypatch.setenv("XDG_CACHE_HOME", str((tmp_path / ".cache").rename(tmp_path / "moved")))
    assert get().parent == tmp_path / "moved" / "npumat"


@pytest.mark.parametrize("place", [".cache", ".cache/npumat"])
@pytest.mark.parametrize("change", [0o757, 0o775, "owner"])
def test_an_exposed_folder_above_is_passed_over(tmp_path, capsys, place, change):
    get()
    give_away(tmp_path / place) if change == "owner" else (tmp_path / place).chmod(change)
    assert get().parent == tmp_path / ".npumat"
    assert str(tmp_path / place) in capsys.readouterr().err


def test_a_sticky_folder_may_lie_above_the_cache_but_not_be_it(tmp_path):
    folder = get()
    (tmp_path / ".cache").chmod(0o1777)
    assert get() == folder
    folder.parent.chmod(0o1777)
    assert get().parent == tmp_path / ".npumat"


def test_links_are_resolved_and_judged_by_their_target_and_owner(tmp_path):
    target = tmp_path / "disk" / "cache"
    for step in target.parent, target:
        step.mkdir(0o755)
    (tmp_path / ".cache").symlink_to(target)
    assert get().parent == target / "npumat"
    target.parent.chmod(0o777)
    assert get().parent == tmp_path / ".npumat"
    target.parent.chmod(0o755)
    give_away(tmp_path / ".cache")
    assert get().parent == tmp_path / ".npumat"


def test_any_umask_will_do(tmp_path):
    before = os.umask(0)
    try:
        assert get().parent == tmp_path / ".cache" / "npumat"
    finally:
        os.umask(before)


def let_another_user_write(path):
    """As `setfacl -m u:4711:rwx`: entries for the owner, that user, the group, the mask, others."""
    entries = [(1, 7, -1), (2, 7, 4711), (4, 5, -1), (16, 7, -1), (32, 5, -1)]
    packed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", packed)
    except OSError:
        pytest.skip("this file system has no access lists")


@pytest.mark.parametrize("other", [None, "member", "primary", "access list"])
def test_a_group_of_ones_own_may_write(tmp_path, account, other):
    folder = get()
    folder.parent.chmod(0o775)
    account.group.gr_name = "me"
    if other == "member":
        account.group.gr_mem.append("you")
    elif other == "primary":
        account.users.append(SimpleNamespace(pw_name="you", pw_gid=os.getegid()))
    elif other:
        let_another_user_write(folder.parent)
    assert get().parent == (tmp_path / ".npumat" if other else folder.parent)


def test_a_folder_that_cannot_be_written_is_used_only_for_what_it_has(tmp_path, monkeypatch):
    built = get()
    monkeypatch.setattr(os, "access", lambda path, _: ".cache" not in str(path))
    assert get() == built
    shutil.rmtree(built)
    assert get().parent == tmp_path / ".npumat"


def test_with_no_safe_place_the_error_has_a_remedy(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    home.chmod(0o777)
    monkeypatch.setenv("HOME", str(home))
    assert get().parent == tmp_path / ".npumat"  # the account's own home
    tmp_path.chmod(0o777)
    with pytest.raises(UnavailableError, match=r"anyone may write to .*; set XDG_CACHE_HOME"):
        get()
    assert not os.listdir(home)


@pytest.mark.parametrize("name", ["a:b", "$ORIGIN"])
def test_a_path_that_the_loader_would_misread_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
    with pytest.raises(UnavailableError, match="the loader cannot take"):
        get()


def test_racing_repairs_agree_on_one_folder():
    (get() / "a.so").unlink()
    all_are_building = threading.Barrier(6, timeout=60)

    def racer(_):
        return get(lambda *paths: (build(*paths), all_are_building.wait())).stat().st_ino

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(racer, range(6)))) == 1
