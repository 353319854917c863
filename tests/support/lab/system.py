"""The operating system of a machine: its distribution, users, kernel, packages and services."""

import os
import shlex
from typing import NamedTuple

from tests.support.lab.description import MACHINES

HOST_NAME = "quokka-rig"
VIDEO, RENDER = 44, 109
# By name: the user id, which is the primary group's id too, and the other groups.
USERS = {"root": (0, []), "marigold": (1000, [VIDEO]), "ollama": (997, [VIDEO, RENDER])}
WSL_KERNELS = {"wsl1": "4.4.0-19041-Microsoft", "wsl2": "6.6.87.2-microsoft-standard-WSL2"}
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Distro(NamedTuple):
    release: str
    libraries: str
    driver_package: str
    package_tool: str


DISTROS = {
    "ubuntu": Distro(
        'PRETTY_NAME="Ubuntu 24.04.2 LTS"\nNAME="Ubuntu"\nVERSION_ID="24.04"\nID=ubuntu\nID_LIKE=debian',
        "/usr/lib/x86_64-linux-gnu",
        "libnvidia-compute-{branch}",
        "dpkg",
    ),
    "debian": Distro(
        'PRETTY_NAME="Debian GNU/Linux 12 (bookworm)"\nNAME="Debian GNU/Linux"\nVERSION_ID="12"\nID=debian',
        "/usr/lib/x86_64-linux-gnu",
        "libcuda1",
        "dpkg",
    ),
    "fedora": Distro(
        'NAME="Fedora Linux"\nID=fedora\nVERSION_ID=42\nPRETTY_NAME="Fedora Linux 42 (Workstation Edition)"',
        "/usr/lib64",
        "xorg-x11-drv-nvidia-cuda-libs",
        "rpm",
    ),
    "arch": Distro('NAME="Arch Linux"\nPRETTY_NAME="Arch Linux"\nID=arch', "/usr/lib", "nvidia-utils", "pacman"),
    "nixos": Distro('ID=nixos\nNAME=NixOS\nPRETTY_NAME="NixOS 25.05 (Warbler)"\nVERSION_ID="25.05"', "", "", ""),
}


def home_of(user):
    return "/root" if user == "root" else f"/home/{user}"


def kernel_release(machine):
    """uname cannot be changed, so only WSL, which is known by its kernel's name, claims another."""
    return WSL_KERNELS.get(machine.host, WSL_KERNELS["wsl2"]) if machine.on_windows else os.uname().release


def write_system(tree, proc, machine):
    for folder in ("usr", "etc/ld.so.conf.d", "var/tmp", "run/lab", "tmp", "dev", "sys/bus/pci/devices", "sys/module"):
        tree.folder(folder)
    for folder in ("tmp", "run/shared"):  # Any user may leave a file in /run/shared, for the test to read.
        tree.folder(folder).chmod(0o1777)
    for name in ("bin", "sbin", "lib", "lib64"):
        tree.link(name, f"usr/{name}")
    for name, target in {"fd": "fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}.items():
        tree.link(f"/dev/{name}", f"/proc/self/{target}")
    tree.link("/dev/ptmx", "pts/ptmx")
    tree.write_all("/etc", {"os-release": DISTROS[machine.distro].release, "hostname": HOST_NAME})
    tree.write("/etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n")
    if machine.host in ("docker", "docker-desktop"):
        tree.write("/.dockerenv")
    else:
        tree.folder("/run/systemd/system")
        tree.write("/usr/bin/systemctl", (MACHINES / "tools/systemctl").read_text(), 0o755)
    if machine.distro == "nixos":
        tree.write("/etc/NIXOS")
    if machine.host == "jetson":
        tree.write("/etc/nv_tegra_release", "# R36 (release), REVISION: 4.3, BOARD: generic, EABI: aarch64\n")
        tree.write("/sys/devices/soc0/family", "Tegra\n")
    secure_boot = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
    if machine.host == "native":
        tree.write(secure_boot, bytes([6, 0, 0, 0, machine.secure_boot]))
    _write_users(tree)
    _write_proc(proc, machine)
    if machine.process and machine.process.unit:
        _write_service(tree, machine.process)


def _write_users(tree):
    users = [f"{name}:x:{uid}:{uid}::{home_of(name)}:/bin/sh" for name, (uid, _) in USERS.items()]
    groups = [f"{name}:x:{uid}:" for name, (uid, _) in USERS.items()]
    for group, gid in {"video": VIDEO, "render": RENDER}.items():
        groups.append(f"{group}:x:{gid}:{','.join(name for name, (_, others) in USERS.items() if gid in others)}")
    tree.write_all("/etc", {"passwd": "\n".join(users), "group": "\n".join(groups)})
    for name in USERS:
        tree.folder(home_of(name))


def _write_proc(proc, machine):
    release, total = kernel_release(machine), machine.ram_gib << 20
    memory = {"MemTotal": total, "MemFree": total // 2, "MemAvailable": total * 9 // 10, "Cached": total * 2 // 5}
    memory |= dict.fromkeys(("Buffers", "Active", "Inactive", "Shmem", "SwapTotal", "SwapFree"), 0)
    files = {
        "version": f"Linux version {release} (builder@buildhost) (gcc 13.3.0) #1 SMP PREEMPT_DYNAMIC",
        "sys/kernel/osrelease": release,
        "meminfo": "\n".join(f"{key + ':':<16}{kb:>8} kB" for key, kb in memory.items()),
        "1/cgroup": "0::/" if machine.host.startswith("docker") else "0::/init.scope",
        "modules": "ext4 1142784 1 - Live 0x0000000000000000",
    }
    proc.write_all("/", files)
    proc.folder("driver")


def process_environment(process):
    account = {"PATH": SYSTEM_PATH, "HOME": home_of(process.user), "USER": process.user, "LANG": "C.UTF-8"}
    return account | process.env | process.env_file


def _write_service(tree, process):
    unit, env_file = f"{process.unit}.service", f"/etc/default/{process.unit}"
    lines = ["[Service]", f"ExecStart=/usr/local/bin/{process.unit} serve", f"User={process.user}"]
    lines += [f'Environment="{name}={value}"' for name, value in process.env.items()]
    properties = {
        "Id": unit,
        "LoadState": "loaded",
        "ActiveState": "active" if process.running else "failed",
        "FragmentPath": f"/etc/systemd/system/{unit}",
        "User": process.user,
        "Environment": " ".join(f'"{text}"' if " " in text else text for text in map("=".join, process.env.items())),
    }
    if process.env_file:
        tree.write(env_file, "".join(f"{name}={shlex.quote(value)}\n" for name, value in process.env_file.items()))
        lines.append(f"EnvironmentFile=-{env_file}")
        properties["EnvironmentFiles"] = f"{env_file} (ignore_errors=yes)"
    tree.write(properties["FragmentPath"], "\n".join(lines) + "\n")
    tree.write(f"/run/lab/units/{unit}", "".join(f"{name}={value}\n" for name, value in properties.items()))


def write_packages(tree, machine):
    """A database for the real dpkg, or a stand-in for another distribution's tool."""
    tool = DISTROS[machine.distro].package_tool
    if tool == "dpkg":
        status = ""
        for (name, version), files in tree.packages.items():
            status += f"Package: {name}\nStatus: install ok installed\nMaintainer: none\nArchitecture: amd64\n"
            status += f"Multi-Arch: same\nVersion: {version}-1\nDescription: {name}\n\n"
            tree.write(f"/var/lib/dpkg/info/{name}:amd64.list", "".join(f"{file}\n" for file in files))
        tree.write_all("/var/lib/dpkg", {"status": status, "info/format": 1})
    elif tool:
        owners = [f"{name} {file}\n" for (name, _), files in tree.packages.items() for file in files]
        tree.write("/run/lab/owners", "".join(owners))
        tree.write(f"/usr/bin/{tool}", (MACHINES / "tools/owner").read_text(), 0o755)
