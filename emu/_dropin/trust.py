"""Whether another user could have written a file, or replaced a folder."""

from __future__ import annotations

import grp
import os
import pwd
import stat
from pathlib import Path


def exposure(path: Path, *, sticky_is_safe: bool = False) -> str | None:
    """Why another user could change `path` itself, if one could. A link is not followed."""
    status = path.lstat()
    # In a user namespace root may go by another number. Whoever owns / can change anything.
    if status.st_uid not in (os.geteuid(), 0, os.stat("/").st_uid):
        return f"{path} belongs to another user"
    mode = status.st_mode
    if stat.S_ISLNK(mode) or (sticky_is_safe and mode & stat.S_ISVTX):
        return None
    if mode & stat.S_IWOTH:
        return f"anyone may write to {path}"
    if mode & stat.S_IWGRP and (_has_access_list(path) or not _is_private(status.st_gid)):
        return f"a group may write to {path}"
    return None


def exposure_on_the_way(path: Path) -> str | None:
    """As `exposure`, for as much of an absolute path as exists, and for where its links lead.

    A sticky folder such as /tmp may lie on the way, as nobody can replace another's entry in it.
    """
    real = Path(os.path.realpath(path))
    links = [step for step in (path, *path.parents) if step.is_symlink()]
    for step in [*links, *reversed(real.parents[:-1]), real]:
        if os.path.lexists(step) and (reason := exposure(step, sticky_is_safe=step != real)):
            return reason
    return None


def _is_private(gid: int) -> bool:
    """Whether the group is this user's alone, as on the systems whose umask is 002."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    members = {*group.gr_mem, *(each.pw_name for each in pwd.getpwall() if each.pw_gid == gid)}
    # The name counts too, since a directory service may not list its users.
    return group.gr_name == user.pw_name and members <= {user.pw_name}


def _has_access_list(path: Path) -> bool:
    """With one, the group's bits stand for every user and group that the list names."""
    try:
        return bool(os.getxattr(path, "system.posix_acl_access"))
    except OSError:
        return False
