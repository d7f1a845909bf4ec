BEGIN TRANSACTION;
CREATE TABLE ascua_batches (
	id TEXT NOT NULL,
	account TEXT NOT NULL,
	endpoint TEXT NOT NULL,
	details BLOB NOT NULL,
	total INTEGER NOT NULL,
	created DOUBLE NOT NULL,
	completed BIGINT DEFAULT '0' NOT NULL,
	failed BIGINT DEFAULT '0' NOT NULL,
	prompt_tokens BIGINT DEFAULT '0' NOT NULL,
	cached_tokens BIGINT DEFAULT '0' NOT NULL,
	completion_tokens BIGINT DEFAULT '0' NOT NULL,
	started DOUBLE,
	cancelled DOUBLE,
	finished DOUBLE,
	PRIMARY KEY (id)
);
INSERT INTO "ascua_batches" VALUES('26f22c83-0bd8-4017-a7cf-d065188b4a34','a','/v1/completions',X'7B7D',3,1.79821219948498606678e+09,1,1,1,0,0,1.79821219949299240109e+09,NULL,NULL);
CREATE TABLE ascua_files (
	id TEXT NOT NULL,
	account TEXT NOT NULL,
	name BLOB NOT NULL,
	purpose TEXT NOT NULL,
	size BIGINT NOT NULL,
	created DOUBLE NOT NULL,
	content BLOB,
	batch TEXT,
	PRIMARY KEY (id)
);
INSERT INTO "ascua_files" VALUES('file-184afcba-3c3c-47f5-985c-f2a8a4ea830b','a',X'696E2E6A736F6E6C','batch',3,1.79821219948100304605e+09,X'7B7D0A',NULL);
CREATE TABLE ascua_items (
	batch TEXT NOT NULL,
	position INTEGER NOT NULL,
	model TEXT NOT NULL,
	reference BLOB NOT NULL,
	body BLOB NOT NULL,
	tries BIGINT DEFAULT '0' NOT NULL,
	worker TEXT,
	expiry DOUBLE,
	status INTEGER,
	result BLOB,
	PRIMARY KEY (batch, position)
);
INSERT INTO "ascua_items" VALUES('26f22c83-0bd8-4017-a7cf-d065188b4a34',0,'m',X'227822',X'',1,NULL,NULL,200,X'7B7D');
INSERT INTO "ascua_items" VALUES('26f22c83-0bd8-4017-a7cf-d065188b4a34',1,'m',X'227922',X'7B2270726F6D7074223A226869227D',0,NULL,NULL,NULL,NULL);
INSERT INTO "ascua_items" VALUES('26f22c83-0bd8-4017-a7cf-d065188b4a34',2,'',X'6E756C6C',X'',0,NULL,NULL,400,X'7B226572726F72223A7B226D657373616765223A224C696E652033222C2274797065223A22696E76616C69645F726571756573745F6572726F72222C22706172616D223A6E756C6C2C22636F6465223A22626164227D7D');
CREATE TABLE ascua_lanes (
	batch TEXT NOT NULL,
	model TEXT NOT NULL,
	account TEXT NOT NULL,
	served DOUBLE NOT NULL,
	PRIMARY KEY (batch, model)
);
INSERT INTO "ascua_lanes" VALUES('26f22c83-0bd8-4017-a7cf-d065188b4a34','m','a',1.79821219949299240109e+09);
CREATE TABLE ascua_models (
	name TEXT NOT NULL,
	PRIMARY KEY (name)
);
INSERT INTO "ascua_models" VALUES('m');
CREATE TABLE ascua_version (
	version INTEGER NOT NULL
);
INSERT INTO "ascua_version" VALUES(1);
CREATE INDEX ascua_files_by_account ON ascua_files (account, created);
CREATE INDEX ascua_files_by_age ON ascua_files (created);
CREATE INDEX ascua_batches_by_account ON ascua_batches (account, created);
CREATE INDEX ascua_batches_by_end ON ascua_batches (finished);
CREATE INDEX ascua_items_waiting ON ascua_items (batch, model, position) WHERE status IS NULL AND worker IS NULL;
CREATE INDEX ascua_items_leased ON ascua_items (expiry) WHERE worker IS NOT NULL;
COMMIT;
