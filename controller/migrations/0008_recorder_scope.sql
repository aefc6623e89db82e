-- The role and the scope of the token that set a recorder. NULL means an unscoped admin.
ALTER TABLE recorders ADD COLUMN permissions TEXT;
