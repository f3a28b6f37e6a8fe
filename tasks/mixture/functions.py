"""A user's own filter."""

from tokenloom.tasks.data.dataset import BadRecord, Record
from tokenloom.tasks.functions import UserFunction


class UserFilter(UserFunction):
    role, key, takes = "filter", "filters.function", ("one dict",)

    def keeps(self, fields: Record) -> bool:
        function = self.load()
        try:
            verdict = function(fields)
        except Exception as error:
            raise BadRecord(f"the filter {self.name} raised {type(error).__name__}: {error}. Correct it.") from None
        if verdict is None:
            raise BadRecord(f"the filter {self.name} returned None. Make it return True to keep, or False to drop.")
        return bool(verdict)
