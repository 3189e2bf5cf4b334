"""Operations on stored events. They return data and never print."""
