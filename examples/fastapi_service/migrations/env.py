import sqlalchemy
from alembic import context
from shop.database import Base, get_sqlalchemy_url

with sqlalchemy.create_engine(get_sqlalchemy_url(), poolclass=sqlalchemy.NullPool).begin() as connection:
    context.configure(connection, target_metadata=Base.metadata)
    context.run_migrations()
