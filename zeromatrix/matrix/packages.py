"""One line of what a stack installs, whether it comes from matrix.yaml or from a file that matrix.yaml names."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from zeromatrix.base.files import digest
from zeromatrix.base.secrets import without_credentials
from zeromatrix.matrix.requirements import Requirement

# uv's own way: a package comes from the first index that has it, where pip takes the best version of all.
FIRST_INDEX, EXCLUDE_NEWER = "--index-strategy=first-index", "--exclude-newer="


@dataclass(frozen=True)
class PipOptions:
    """The option lines of a requirements file. As with pip, they hold for all that is installed with it."""

    index_url: tuple[str, ...] = ()
    extra_index_url: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    trusted_host: tuple[str, ...] = ()
    # As pip spells them: --no-index, --pre, --no-binary=NAME and --only-binary=NAME. And uv's own two above.
    flags: tuple[str, ...] = ()
    # What the file asks for and is not done, in words for a row's note.
    remarks: tuple[str, ...] = ()

    @classmethod
    def joined(cls, every: Iterable["PipOptions"]) -> "PipOptions":
        columns = zip(*(vars(each).values() for each in dict.fromkeys(every)), strict=True)
        return cls(*(tuple(dict.fromkeys(value for values in column for value in values)) for column in columns))

    @property
    def addresses(self) -> list[str]:
        return [*self.index_url, *self.extra_index_url, *self.find_links]

    def with_addresses(self, change: Callable[[str], str]) -> "PipOptions":
        names = ("index_url", "extra_index_url", "find_links")
        return replace(self, **{name: tuple(map(change, getattr(self, name))) for name in names})

    def lines(self) -> list[str]:
        valued = {
            name.replace("_", "-"): values for name, values in vars(self).items() if name not in ("flags", "remarks")
        }
        return [*(f"--{name} {value}" for name, values in valued.items() for value in values), *self.flags]


NO_OPTIONS = PipOptions()


@dataclass(frozen=True)
class Package:
    requirement: Requirement
    # A name under `indexes`, or the address that a lock file gives.
    index: str | None = None
    no_deps: bool = False
    # It limits the version of a package, and installs none.
    constraint: bool = False
    # A constraint that holds in place of what other packages ask for.
    override: bool = False
    # A lock file has its dependencies too.
    locked: bool = False
    hashes: tuple[str, ...] = ()
    options: PipOptions = NO_OPTIONS

    def identity(self, content: str, index: object) -> str:
        """A hash of what it installs. `content` is the digest of a local path, and `index` stands for its index."""
        wanted = self.requirement
        where = (content if wanted.path else without_credentials(wanted.url)) + wanted.fragment
        # Only a requirements or lock file can say these. Left out where unset, they keep older hashes valid.
        more = {"constraint": self.constraint, "hashes": sorted(self.hashes), "override": self.override}
        parts = [wanted.name, wanted.extras, wanted.specifier, wanted.marker, where, index, self.no_deps]
        return digest([*parts, *([name, value] for name, value in more.items() if value)])


Steps = tuple[tuple[Package, ...], ...]


def options_of(steps: Steps) -> PipOptions:
    stated = [package.options for step in steps for package in step if package.options is not NO_OPTIONS]
    return PipOptions.joined(stated) if stated else NO_OPTIONS
