"""Routes that tell what runs now, and how to call it."""

from opyard_service.api.routing import Routes

routes = Routes()
