"""Runs a command inside a staged machine: `python -IS enter.py FOLDER COMMAND...`.

The machine's files are in FOLDER/root. In new user, mount and host-name namespaces, this lays them over the real /usr,
/etc and /proc, makes that folder the root, and becomes the command, so signals and the exit code need no passing on.
The mounts are private, and end with the command.
"""

import ctypes
import marshal
import os
import sys

NEW_USERS, NEW_MOUNTS, NEW_HOST_NAME = 0x10000000, 0x20000, 0x4000000
READ_ONLY, BIND, RECURSIVE, PRIVATE = 0x1, 0x1000, 0x4000, 0x40000
SIGNAL_AT_PARENT_DEATH, SIGKILL, SIGPIPE, SIGXFSZ = 1, 9, 13, 25

libc = ctypes.CDLL(None, use_errno=True)


def call(function, *arguments):
    if getattr(libc, function)(*(os.fsencode(each) if isinstance(each, str) else each for each in arguments)):
        raise OSError(ctypes.get_errno(), f"{function}{arguments}: {os.strerror(ctypes.get_errno())}")


def write(path, text):
    with open(path, "w") as file:
        file.write(text)


def unshare():
    """Root keeps every user, so that a machine can have several. Anybody else is alone in there, as root."""
    uid, gid, parent = os.geteuid(), os.getegid(), os.getpid()
    unshared, tell = os.pipe()
    if not (mapper := os.fork()):
        # Only a process that stayed outside may map more than one user.
        os.close(tell)
        if os.read(unshared, 1):
            if uid:
                write(f"/proc/{parent}/setgroups", "deny")
            write(f"/proc/{parent}/uid_map", f"0 {uid} {1 if uid else 65536}")
            write(f"/proc/{parent}/gid_map", f"0 {gid} {1 if uid else 65536}")
        os._exit(0)
    call("unshare", NEW_USERS | NEW_MOUNTS | NEW_HOST_NAME)
    os.write(tell, b".")
    if os.waitpid(mapper, 0)[1]:
        sys.exit("cannot map users in a user namespace")
    call("mount", None, "/", None, RECURSIVE | PRIVATE, None)


def bind(source, target):
    call("mount", source, target, None, BIND | RECURSIVE, None)


def lend(path, root):
    """Shows a real file or folder at the same place in the machine."""
    os.makedirs(root + (path if os.path.isdir(path) else os.path.dirname(path)), exist_ok=True)
    if not os.path.exists(root + path):
        write(root + path, "")
    bind(path, root + path)


def mount_machine(folder, lent):
    root = f"{folder}/root"
    os.chdir(folder)  # Relative paths keep commas and colons out of the mount options.
    for name in ("usr", "etc"):
        call("mount", "overlay", f"root/{name}", "overlay", READ_ONLY, f"lowerdir=root/{name}:hidden/{name}:/{name}")
    overrides = [
        f"/proc/{name}" for name in ("version", "meminfo", "modules", "driver", "sys/kernel/osrelease", "1/cgroup")
    ]
    shown = ["/usr", "/etc"]
    for path in sorted({"/proc", *lent} - {"/"}):
        if os.path.exists(path) and not any(f"{path}/".startswith(f"{parent}/") for parent in shown):
            lend(path, root)
            shown.append(path)
    for path in overrides:
        if os.path.exists(path):  # A kernel without loadable modules has no /proc/modules to cover.
            bind(folder + path, root + path)
    os.chroot(root)


def become(account):
    uid, groups = account
    if uid:
        os.setgroups(groups)
        os.setgid(uid)
        os.setuid(uid)


def start_process(account, env):
    """The machine's running program, which dies with the command. Returns once it has its own environment."""
    started, closed_by_exec = os.pipe()
    if not (pid := os.fork()):
        for stream in range(3):
            os.dup2(os.open("/dev/null", os.O_RDWR), stream)
        become(account)
        os.chdir("/")
        call("prctl", SIGNAL_AT_PARENT_DEATH, SIGKILL)
        os.execve("/bin/sleep", ["sleep", "600"], env)
    os.close(closed_by_exec)
    os.read(started, 1)
    write("/run/lab/pid", str(pid))
    return pid


def main(folder, *command):
    with open(f"{folder}/plan", "rb") as file:
        plan = marshal.load(file)
    start = os.getcwd()
    os.umask(0o022)
    unshare()
    call("sethostname", plan["host_name"], len(plan["host_name"]))
    mount_machine(folder, plan["lent"] + ([] if plan["account"][0] else [start]))
    os.chdir(plan["home"] if plan["account"][0] else start)
    if plan["process"]:
        pid = start_process(*plan["process"])
        command = [word.replace("{pid}", str(pid)) for word in command]
    become(plan["account"])
    for number in (SIGPIPE, SIGXFSZ):  # Python ignores them, and the command would inherit that.
        libc.signal(number, None)
    env = {name: value for name, value in os.environ.items() if plan["foreign_env"].get(name) != value}
    os.execvpe(command[0], command, env)


main(*sys.argv[1:])
