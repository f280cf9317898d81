CREATE TABLE sennit_actors (
        id INTEGER PRIMARY KEY, kind TEXT NOT NULL, key TEXT  NOT NULL,
        version INTEGER NOT NULL DEFAULT 0, holder TEXT, expires DOUBLE PRECISION,
        log INTEGER, length INTEGER NOT NULL DEFAULT 0, state TEXT, notes TEXT, tail TEXT,
        UNIQUE (kind, key));
INSERT INTO "sennit_actors" VALUES(785457165588829010,'shop','parent',2,NULL,1.79917089267999625199e+09,785457165588829011,6,'{"version":1,"value":{"charges":1}}','{"usage":{"in_tokens":2898,"out_tokens":7,"usd":0.002905,"calls":3}}',NULL);
INSERT INTO "sennit_actors" VALUES(785457165588829013,'shop','fork',2,NULL,1.79917089268200778963e+09,548651663124482656,6,'{"version":1,"value":{"charges":1}}','{"usage":{"in_tokens":294,"out_tokens":2,"usd":0.000296}}',NULL);
INSERT INTO "sennit_actors" VALUES(785457165588829016,'Brief','k',3,NULL,1.79917089268800258631e+09,785457165588829017,6,NULL,'{"usage":{"in_tokens":868,"out_tokens":17,"usd":0.000885,"calls":4},"budgets":[[100000,null,885,0.0008850000000000002,""]],"summary":[4,"re user: one\n\nassistant: re one\n\nuser: two\n\nassistant: re two",[]]}',NULL);
INSERT INTO "sennit_actors" VALUES(785457165588829020,'shop','parked',0,NULL,1.79917089276400303833e+09,NULL,0,NULL,NULL,'{"turn":"204dc0fc03be6049bce91c78","messages":[{"role":"user","content":"charge p, refund p"}],"running":[{"role":"assistant","tool_calls":[{"id":"call_4be007c6a465","name":"charge","arguments":"{\"order\":\"p\"}"},{"id":"call_ee477f5b2f90","name":"refund","arguments":"{\"order\":\"p\"}"}]},{"role":"tool","content":"charged p","tool_call_id":"call_4be007c6a465"},{"role":"tool","content":"The turn was interrupted before this tool started. It did not run.","tool_call_id":"call_ee477f5b2f90","is_error":true}],"restart":false,"state":"{\"version\":1,\"value\":{\"charges\":1}}","notes":"{\"usage\":{\"in_tokens\":271,\"out_tokens\":2,\"usd\":0.000273}}"}');
INSERT INTO "sennit_actors" VALUES(785457165588829022,'shop','stalled',0,NULL,1.79917089278098130231e+09,NULL,0,NULL,NULL,'{"turn":"x","messages":[{"role":"user","content":"charge s"},{"role":"assistant","tool_calls":[{"id":"call_5c4222bafa08","name":"charge","arguments":"{\"order\":\"s\"}"}]},{"role":"tool","content":"charged s","tool_call_id":"call_5c4222bafa08"}],"running":[],"restart":false,"state":"{\"version\":1,\"value\":{\"charges\":1}}","notes":"{\"usage\":{\"in_tokens\":269,\"out_tokens\":1,\"usd\":0.00027}}"}');
INSERT INTO "sennit_actors" VALUES(785457165588829023,'','job',0,NULL,1.79917089281099534031e+09,NULL,0,NULL,NULL,NULL);
INSERT INTO "sennit_actors" VALUES(785457165588829024,'shop','asked',1,NULL,1.799170892802989006e+09,785457165588829025,2,NULL,'{"usage":{"in_tokens":268,"out_tokens":2,"usd":0.00027}}',NULL);
INSERT INTO "sennit_actors" VALUES(785457165588829026,'shop','told',0,NULL,1.79917089281900167462e+09,NULL,0,NULL,NULL,'{"turn":"2c5e7cf8e8fb4d78443f9939","messages":[{"role":"user","content":"charge t"}],"running":[{"role":"assistant","tool_calls":[{"id":"call_c8cb2fb94faa","name":"charge","arguments":"{\"order\":\"t\"}"}]},{"role":"tool","content":"charged t","tool_call_id":"call_c8cb2fb94faa"}],"restart":false,"state":"{\"version\":1,\"value\":{\"charges\":1}}","notes":"{\"usage\":{\"in_tokens\":269,\"out_tokens\":1,\"usd\":0.00027}}"}');
CREATE TABLE sennit_entries (
        log INTEGER NOT NULL, position INTEGER NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (log, position));
INSERT INTO "sennit_entries" VALUES(785457165588829011,0,'{"role":"user","content":"charge a"}');
INSERT INTO "sennit_entries" VALUES(785457165588829011,1,'{"role":"assistant","tool_calls":[{"id":"call_00663649e750","name":"charge","arguments":"{\"order\":\"a\"}"}]}');
INSERT INTO "sennit_entries" VALUES(785457165588829011,2,'{"role":"tool","content":"charged a","tool_call_id":"call_00663649e750"}');
INSERT INTO "sennit_entries" VALUES(785457165588829011,3,'{"role":"assistant","content":"re charged a"}');
INSERT INTO "sennit_entries" VALUES(785457165588829011,4,'{"role":"user","content":["look é",{"url":"https://example.com/a.png"}]}');
INSERT INTO "sennit_entries" VALUES(785457165588829011,5,'{"role":"assistant","content":"re look é"}');
INSERT INTO "sennit_entries" VALUES(548651663124482656,4,'{"role":"user","content":"own"}');
INSERT INTO "sennit_entries" VALUES(548651663124482656,5,'{"role":"assistant","content":"re own"}');
INSERT INTO "sennit_entries" VALUES(785457165588829017,0,'{"role":"user","content":"one"}');
INSERT INTO "sennit_entries" VALUES(785457165588829017,1,'{"role":"assistant","content":"re one"}');
INSERT INTO "sennit_entries" VALUES(785457165588829017,2,'{"role":"user","content":"two"}');
INSERT INTO "sennit_entries" VALUES(785457165588829017,3,'{"role":"assistant","content":"re two"}');
INSERT INTO "sennit_entries" VALUES(785457165588829017,4,'{"role":"user","content":"three"}');
INSERT INTO "sennit_entries" VALUES(785457165588829017,5,'{"role":"assistant","content":"re three"}');
INSERT INTO "sennit_entries" VALUES(785457165588829025,0,'{"role":"user","content":"asked"}');
INSERT INTO "sennit_entries" VALUES(785457165588829025,1,'{"role":"assistant","content":"re asked"}');
CREATE TABLE sennit_format (version INTEGER NOT NULL);
INSERT INTO "sennit_format" VALUES(1);
CREATE TABLE sennit_inbox (
        actor INTEGER NOT NULL, id TEXT NOT NULL, place INTEGER NOT NULL, method TEXT NOT NULL,
        arguments TEXT NOT NULL, keep INTEGER NOT NULL, attempts INTEGER NOT NULL,
        status TEXT NOT NULL, result TEXT, error TEXT, PRIMARY KEY (actor, id));
INSERT INTO "sennit_inbox" VALUES(785457165588829010,'x',0,'chat','{"args":[{"value":"charge a"}],"kwargs":{}}',1,1,'done','{"value":"re charged a"}',NULL);
INSERT INTO "sennit_inbox" VALUES(785457165588829020,'204dc0fc03be6049bce91c78',0,'chat','{"args":[{"value":"charge p, refund p"}],"kwargs":{}}',0,0,'parked',NULL,NULL);
INSERT INTO "sennit_inbox" VALUES(785457165588829022,'x',0,'chat','{"args":[{"value":"charge s"}],"kwargs":{}}',1,0,'stalled',NULL,'{"type":"sennit.actors.errors:Unavailable","message":"down","args":["down"],"attributes":{"text":"","status":null}}');
INSERT INTO "sennit_inbox" VALUES(785457165588829024,'555a7d25567f1ad131cccad8',0,'chat','{"args":[{"value":"asked"}],"kwargs":{}}',1,1,'done','{"value":"re asked"}',NULL);
INSERT INTO "sennit_inbox" VALUES(785457165588829026,'2c5e7cf8e8fb4d78443f9939',0,'chat','{"args":[{"value":"charge t"}],"kwargs":{}}',0,0,'ready',NULL,NULL);
INSERT INTO "sennit_inbox" VALUES(785457165588829026,'97892107c6f45e3a54ace395',1,'chat','{"args":[{"value":"queued"},{"value":{"url":"https://example.com/a.png"}}],"kwargs":{}}',0,0,'ready',NULL,NULL);
CREATE TABLE sennit_journal (
        actor INTEGER NOT NULL, path TEXT  NOT NULL, fingerprint TEXT NOT NULL,
        kind TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (actor, path));
INSERT INTO "sennit_journal" VALUES(785457165588829020,'a1.','c8a4cbfe4b534917ccd1298e','value','{"seconds":0.0001319970001532056,"usage":{"in_tokens":271,"out_tokens":2,"usd":0.000273},"reply":{"message":{"role":"assistant","tool_calls":[{"id":"call_4be007c6a465","name":"charge","arguments":"{\"order\":\"p\"}"},{"id":"call_ee477f5b2f90","name":"refund","arguments":"{\"order\":\"p\"}"}]},"usage":{"in_tokens":271,"out_tokens":2,"usd":0.000273},"stop":"tool","queued":0.0}}');
INSERT INTO "sennit_journal" VALUES(785457165588829020,'a2.a0.a0.','7bc2b1d0341e67a933b7af63','effect','{"result":{"role":"tool","content":"charged p","tool_call_id":"call_4be007c6a465"},"state":"{\"version\":1,\"value\":{\"charges\":1}}","time":1799170877694162847}');
INSERT INTO "sennit_journal" VALUES(785457165588829020,'a2.a1.Aa1.','approval','effect','{}');
INSERT INTO "sennit_journal" VALUES(785457165588829022,'a1.','340b5383c76ff35c94d7ed35','value','{"seconds":0.00023881600009190151,"usage":{"in_tokens":269,"out_tokens":1,"usd":0.00027},"reply":{"message":{"role":"assistant","tool_calls":[{"id":"call_5c4222bafa08","name":"charge","arguments":"{\"order\":\"s\"}"}]},"usage":{"in_tokens":269,"out_tokens":1,"usd":0.00027},"stop":"tool","queued":0.0}}');
INSERT INTO "sennit_journal" VALUES(785457165588829022,'a2.a0.a0.','1ce0a083bbd037409f78414b','effect','{"result":{"role":"tool","content":"charged s","tool_call_id":"call_5c4222bafa08"},"state":"{\"version\":1,\"value\":{\"charges\":1}}","time":1799170877779521492}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a0.','budget','value','[2146,0.0021460000000000003,871,0.000871]');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a1.a0.a0.','44a47226665f3412dca047c0','value','{"seconds":0.00014108999994277838,"usage":{"in_tokens":189,"out_tokens":2,"usd":0.000191},"reply":{"message":{"role":"assistant","content":"re x"},"usage":{"in_tokens":189,"out_tokens":2,"usd":0.000191},"queued":0.0007256920000600076}}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a1.wa0.','each','value','0');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a1.a1.a0.','cf1192fd1181b6deca1c79a1','value','{"seconds":0.00013448000004245841,"usage":{"in_tokens":189,"out_tokens":2,"usd":0.000191},"reply":{"message":{"role":"assistant","content":"re y"},"usage":{"in_tokens":189,"out_tokens":2,"usd":0.000191},"queued":0.0018278850000115199}}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a1.wa1.','each','value','1');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a2.a0.a0.','7bb6496edc3999fda48b3b39','value','{"seconds":0.00014220200000636396,"usage":{"in_tokens":190,"out_tokens":2,"usd":0.000192},"reply":{"message":{"role":"assistant","content":"re raced"},"usage":{"in_tokens":190,"out_tokens":2,"usd":0.000192},"queued":0.0015127049998682196}}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a2.wa0.','race of 1','value','0');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a4.','5f1890fbd4bb0018aa2d50d3','effect','{"result":"{\"value\":null}","time":1799170877792623193}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a5.a0.a0.','ed81f2641e8fa51e3dfd321d','failure','{"seconds":0.0009391800001594675,"usage":{"usd":0.0,"calls":0},"error":"{\"type\":\"sennit.actors.errors:Unavailable\",\"message\":\"down\",\"args\":[\"down\"],\"attributes\":{\"text\":\"\",\"status\":null}}"}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a6.a0.','seed','value','11909135690004142193');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a6.a1.a0.a0.a0.','d249b592063c3e4be8acd8b7','value','{"seconds":0.00014548700005434512,"usage":{"in_tokens":13,"out_tokens":2,"usd":0.000015},"reply":{"message":{"role":"assistant","content":"re mixed"},"usage":{"in_tokens":13,"out_tokens":2,"usd":0.000015},"queued":0.0013453859999117412}}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a6.a1.a0.a2.a0.','d249b592063c3e4be8acd8b7','value','{"seconds":0.00008858199998940108,"usage":{"in_tokens":13,"out_tokens":2,"usd":0.000015},"reply":{"message":{"role":"assistant","content":"re mixed"},"usage":{"in_tokens":13,"out_tokens":2,"usd":0.000015},"queued":0.0013758110001163004}}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a6.a1.a0.wa0.','fan-out of 2','value','[[0,false,null],[1,false,null]]');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a7.','31d9f8b13c2a72523626d398','effect','{"result":"{\"value\":\"re asked\"}","receipt":"{\"in_tokens\":268,\"out_tokens\":2,\"usd\":0.00027}"}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a8.','4bb2cdc768ac72c3606c460e','value','{"seconds":0.0001528079999388865,"usage":{"in_tokens":190,"out_tokens":1,"usd":0.000191},"reply":{"message":{"role":"assistant","tool_calls":[{"id":"call_1b2583a58c2a","name":"ship","arguments":"{\"order\":\"s\"}"}]},"usage":{"in_tokens":190,"out_tokens":1,"usd":0.000191},"stop":"tool","queued":0.0005819269999847165}}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'a9.a0.a0.','1d42bcac87fe6bc20fbfe31b','effect','{"result":{"role":"tool","content":"shipped s","tool_call_id":"call_1b2583a58c2a"},"time":1799170877808122058}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'aa.','57815f4343c61bea87d48e37','value','{"seconds":0.00009973900000659341,"usage":{"in_tokens":207,"out_tokens":3,"usd":0.00021},"reply":{"message":{"role":"assistant","content":"re shipped s"},"usage":{"in_tokens":207,"out_tokens":3,"usd":0.00021},"queued":0.0005925030000071274}}');
INSERT INTO "sennit_journal" VALUES(785457165588829023,'ab.Wa0.','waste','value','{"in_tokens":861,"out_tokens":10,"usd":0.000871,"estimated":true}');
INSERT INTO "sennit_journal" VALUES(785457165588829026,'a1.','cedd260d82fd3da8a0b08980','value','{"seconds":0.00015129600001273502,"usage":{"in_tokens":269,"out_tokens":1,"usd":0.00027},"reply":{"message":{"role":"assistant","tool_calls":[{"id":"call_c8cb2fb94faa","name":"charge","arguments":"{\"order\":\"t\"}"}]},"usage":{"in_tokens":269,"out_tokens":1,"usd":0.00027},"stop":"tool","queued":0.0}}');
INSERT INTO "sennit_journal" VALUES(785457165588829026,'a2.a0.a0.','0d88633dd0faabcaa700d2b5','effect','{"result":{"role":"tool","content":"charged t","tool_call_id":"call_c8cb2fb94faa"},"state":"{\"version\":1,\"value\":{\"charges\":1}}","time":1799170877816659124}');
CREATE TABLE sennit_logs (
        id INTEGER PRIMARY KEY, parent INTEGER, base INTEGER NOT NULL, owned INTEGER NOT NULL);
INSERT INTO "sennit_logs" VALUES(548651663124482656,785457165588829011,4,1);
INSERT INTO "sennit_logs" VALUES(785457165588829011,NULL,0,1);
INSERT INTO "sennit_logs" VALUES(785457165588829017,NULL,0,1);
INSERT INTO "sennit_logs" VALUES(785457165588829025,NULL,0,1);
CREATE TABLE sennit_questions (
        actor INTEGER NOT NULL, id TEXT NOT NULL, place INTEGER NOT NULL, body TEXT NOT NULL,
        answer TEXT, PRIMARY KEY (actor, id));
INSERT INTO "sennit_questions" VALUES(785457165588829020,'13f5c1da1b0ca979607cd928',1799170877693252920,'{"id":"13f5c1da1b0ca979607cd928","tool":"refund","arguments":{"order":"p"}}',NULL);
CREATE TABLE sennit_waits (
        holder TEXT NOT NULL, awaited TEXT NOT NULL, PRIMARY KEY (holder, awaited));
CREATE INDEX sennit_logs_parent ON sennit_logs (parent) WHERE parent IS NOT NULL;
CREATE INDEX sennit_inbox_open ON sennit_inbox (actor, place) WHERE status <> 'done';
CREATE INDEX sennit_inbox_ready ON sennit_inbox (actor) WHERE status = 'ready';
CREATE INDEX sennit_questions_open ON sennit_questions (actor, place) WHERE answer IS NULL;
CREATE INDEX sennit_journal_effects ON sennit_journal (actor, path) WHERE kind = 'effect';
