"""Django on both sides: emit joins atomic(), and handlers use the ORM."""
