"""Repositories for tests."""

import subprocess


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=CI", "-c", "user.email=ci@example.com"]
    return subprocess.check_output([*command, *arguments], text=True).strip()


def commit(folder, *paths):
    git(folder, "init", "--quiet")
    git(folder, "add", "--", *paths)
    git(folder, "commit", "--quiet", "--allow-empty", "-m", "A change")
    return git(folder, "rev-parse", "HEAD")
