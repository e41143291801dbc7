"""An actor that other programs find by its name."""


class Named:
    """`description` tells them what they have found. It is None until that is ready for them."""

    description: object = None

    async def describe(self) -> object:
        return self.description
