"""Hands out a pool's pages, and finds those that already hold a request's first tokens."""

from collections.abc import Sequence

# A full page's keys follow from its tokens and all before them, which the page before stands for.
type Contents = tuple[int | None, tuple[int, ...]]


class PagePool:
    def __init__(self, count: int) -> None:
        self.free = list(range(count))
        self._users = [0] * count
        self._page_with: dict[Contents, int] = {}
        self._contents: dict[int, Contents] = {}

    def take(self) -> int:
        page = self.free.pop()
        self._users[page] = 1
        return page

    def publish(self, page: int, contents: Contents) -> None:
        """Offers a full page to other requests. Nobody writes to it again."""
        if self._page_with.setdefault(contents, page) == page:
            self._contents[page] = contents

    def share(self, contents: Contents) -> int | None:
        """A page that holds these contents, if there is one, with one more user."""
        if (page := self._page_with.get(contents)) is not None:
            self._users[page] += 1
        return page

    def give_back(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if self._users[page] == 0:
                self.free.append(page)
                if page in self._contents:
                    del self._page_with[self._contents.pop(page)]
