"""Arrays that are stored under a name, for everyone to read."""

from opyard._core.dtypes import NDArray
from opyard._core.errors import AlreadyExists, NotFound
from opyard._core.spec import Spec
from opyard_service.publishing import formats
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.principals import Principal
from opyard_service.registry.definitions import check_name
from opyard_service.store.session import Record, digest_of


def store_array(
    catalog: Catalog, author: Principal, name: str, array: NDArray, *, replace: bool
) -> None:
    check_name(name, "an array")
    digest = digest_of(array)
    definition = formats.encode_array(digest, Spec.of(array))
    with catalog.writing(author) as writer:
        old = catalog.versions(name, "array")
        if old and old[-1].definition == definition:
            return
        if old and not replace:
            raise AlreadyExists(
                f"Another array is stored as {name}, by {old[-1].author}. Pass replace=True."
            )
        record = Record(name, "array", "", writer.next_version(name, "array"), 0, definition)
        writer.add(record, {digest: array}, "stored")
        writer.remove(old)


def delete_array(catalog: Catalog, author: Principal, name: str) -> None:
    with catalog.writing(author) as writer:
        if not (records := catalog.versions(name, "array")):
            raise NotFound(f"There is no stored array {name[:300]!r}.")
        writer.remove(records)
