-- A state.db as format 1 writes it. Never change this file: add one per format.
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
PRAGMA user_version = 1;
CREATE TABLE state (section TEXT, key TEXT, sum INTEGER, value BLOB, PRIMARY KEY (section, key));
CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, queue TEXT, class INTEGER, items INTEGER, sum INTEGER, data BLOB);
CREATE INDEX outbox_order ON outbox (queue, id);
INSERT INTO state VALUES ('judge', 'llama', 3808858755, CAST('123456789' AS BLOB));
INSERT INTO outbox VALUES (7, 'influx/alerts', 2, 2, 3808858755, CAST('123456789' AS BLOB));
