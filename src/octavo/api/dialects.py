"""Every dialect. A server answers their endpoints, and a gateway passes them on."""

from octavo.api import openai

DIALECTS = (openai.DIALECT,)
