"""The operator's folder: the server's address and keys, and the roster of devices."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from fedpriv.core.errors import require
from fedpriv.deploy import keys, stored
from fedpriv.deploy.bundle import Bundle, check_name, split_address

FILE = "federation.json"


@dataclass(frozen=True)
class Member:
    name: str
    key: str
    """Public, in PEM."""
    revoked: bool = False


class Federation:
    """The roster only grows and names are never reused, so a run can keep its clients by name."""

    def __init__(self, folder: Path) -> None:
        require(
            (folder / FILE).is_file(),
            f"{folder} is not a federation: make one with `fedpriv deploy init {folder} --address HOST:PORT`.",
        )
        self.folder = folder.absolute()
        self.address: str = stored.read_json(folder / FILE)["address"]
        self.authority, self.certificate, self.key = _key_files(self.folder)

    @classmethod
    def create(cls, folder: Path, address: str) -> "Federation":
        host, _ = split_address(address)
        require(
            not (folder / FILE).exists(),
            f"{folder} is a federation already, and new keys would shut its devices out: choose another folder.",
        )
        stored.make_folder(folder)
        for path, text in zip(_key_files(folder), dataclasses.astuple(keys.server_keys(host)), strict=True):
            stored.write(path, text)
        stored.write_json(folder / FILE, {"address": address, "devices": []})
        return cls(folder)

    def members(self) -> list[Member]:
        return [Member(**values) for values in stored.read_json(self.folder / FILE)["devices"]]

    def enrol(self, names: Sequence[str], into: Path) -> list[Path]:
        """Write each device's bundle. Its private key is kept nowhere else."""
        paths = [into / f"{name}.bundle" for name in names]
        with self.changing():
            members = self.members()
            taken = {member.name.lower() for member in members}
            for name, path in zip(names, paths, strict=True):
                check_name(name)
                require(name.lower() not in taken, f"The name {name} is taken, for good: choose another.")
                require(
                    not path.exists(), f"{path} exists already: move it, or give --output another folder."
                )
                taken.add(name.lower())
            stored.make_folder(into)
            for name, path in zip(names, paths, strict=True):
                key = keys.device_key()
                Bundle(name, self.address, self.authority.read_text(), keys.private_pem(key)).write(path)
                members.append(Member(name, keys.public_pem(key)))
            self._store(members)
        return paths

    def revoke(self, names: Sequence[str]) -> None:
        with self.changing():
            members = self.members()
            unknown = ", ".join(sorted(set(names) - {member.name for member in members}))
            require(
                not unknown,
                f"No device is named {unknown}: `fedpriv deploy status {self.folder}` lists them.",
            )
            self._store([dataclasses.replace(m, revoked=m.revoked or m.name in names) for m in members])

    def changing(self) -> filelock.BaseFileLock:
        """Held while a file of this folder is read and rewritten."""
        return filelock.FileLock(self.folder / "changing.lock")

    def _store(self, members: Sequence[Member]) -> None:
        devices = [dataclasses.asdict(member) for member in members]
        stored.write_json(self.folder / FILE, {"address": self.address, "devices": devices})


def _key_files(folder: Path) -> tuple[Path, Path, Path]:
    return folder / "authority.crt", folder / "server.crt", folder / "server.key"
