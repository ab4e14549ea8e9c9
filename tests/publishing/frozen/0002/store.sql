BEGIN TRANSACTION;
CREATE TABLE opyard_chunks (
	digest TEXT NOT NULL, 
	position INTEGER NOT NULL, 
	data BLOB NOT NULL, 
	PRIMARY KEY (digest, position)
);
INSERT INTO "opyard_chunks" VALUES('6b9a87a98fd1a1db4c9eec6d0898d5548c1dd75720b6f3afe0ba0842ed0a9bae',0,X'000000000000003E0000803E0000C03E0000003F0000203F0000403F0000603F0000803F0000903F0000A03F0000B03F');
INSERT INTO "opyard_chunks" VALUES('6743e4cf997f632c7fd39686d638a863bc0a313a56c50251bb6e3b61a734ba21',0,X'010100010101');
INSERT INTO "opyard_chunks" VALUES('1df5eb09954a8d89e89a440fe7cfa34caab53d971dbf477a86006ab14759fc44',0,X'FEFF00010203');
INSERT INTO "opyard_chunks" VALUES('f79d0b2c820df8c731416a2573b7231d100a803a2310010e339c9a5de4eb44e1',0,X'FEFFFFFF0000010002000300');
INSERT INTO "opyard_chunks" VALUES('89ae83578f7aad7cb77ddccfa2cfd086434ef37904322dc9aa5a8b76c114611b',0,X'FEFFFFFFFFFFFFFF00000000010000000200000003000000');
INSERT INTO "opyard_chunks" VALUES('3d9467eb42707f40fabba3959c212e9e84f0d46b36360bbe5c9edb5ecfd98188',0,X'FEFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF0000000000000000010000000000000002000000000000000300000000000000');
INSERT INTO "opyard_chunks" VALUES('7a12d61c213663e976c9d852f4c2a21a13fdeaa66502a7c6aa243dd904486d57',0,X'FEFF00010203');
INSERT INTO "opyard_chunks" VALUES('1cd739f38bcca3b5c58b202d6ae33d097109405574a8030eca5407d335c1f40a',0,X'FEFFFFFF0000010002000300');
INSERT INTO "opyard_chunks" VALUES('efb0ee49c1cdedf2bc92112be15e778ff05c23fcd911d7e077445d83413c3a26',0,X'FEFFFFFFFFFFFFFF00000000010000000200000003000000');
INSERT INTO "opyard_chunks" VALUES('5dc5ec84c2d84abf00acaf358438cf813465ca4987733ebb43c2a39e58d67545',0,X'FEFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF0000000000000000010000000000000002000000000000000300000000000000');
INSERT INTO "opyard_chunks" VALUES('09389e1f98d7abd1d1f3e87ff77053575e5d24489df14f98c8f87fb684166dce',0,X'00C000BC0000003C00400042');
INSERT INTO "opyard_chunks" VALUES('a5f379803aac5074c46d92f15b13540a71111e0803a691800bc76de0300bd691',0,X'00C080BF0000803F00404040');
INSERT INTO "opyard_chunks" VALUES('7a84354230de4db6defc331071d11f1f990cfb65797cb931510e57067d69a435',0,X'000000C0000080BF000000000000803F0000004000004040');
INSERT INTO "opyard_chunks" VALUES('6328df02d5e34dc8a0d77e3982d3da5edc5653b6ac3fb425568277af8b1d17ab',0,X'00000000000000C0000000000000F0BF0000000000000000000000000000F03F00000000000000400000000000000840');
INSERT INTO "opyard_chunks" VALUES('d966efa3111a84f7e36c3b11d73af79b5d6c2fff031f877648cbb0e01facb562',0,X'000000C000000000000080BF0000000000000000000000000000803F0000000000000040000000000000404000000000');
INSERT INTO "opyard_chunks" VALUES('fe2dcb1e22055858e4166a738245a66100672f04af9d842d32c356a217b68994',0,X'00000000000000C00000000000000000000000000000F0BF000000000000000000000000000000000000000000000000000000000000F03F00000000000000000000000000000040000000000000000000000000000008400000000000000000');
INSERT INTO "opyard_chunks" VALUES('0af6563e7a9d03a026b16eb3abf830b861822887eb03ee2c52bcc0a51991e80e',0,X'000000000000F87F');
INSERT INTO "opyard_chunks" VALUES('90ff15c65b0e4ac6c224eb5ffe2891684a9cbdd2ebf50f5f3a07cedaf7d813c4',0,X'000000000000803F00000040');
INSERT INTO "opyard_chunks" VALUES('ba2649dd09fc28d6da5ce597daf1df22cbcc44a38e3df7469460e4c48458bd23',0,X'00004040000080400000A040');
INSERT INTO "opyard_chunks" VALUES('7bc8391e100b4b26fc49bd2fb1a6d80c46d52f5df6309539454e97e41afd1748',0,X'00006041');
INSERT INTO "opyard_chunks" VALUES('e9985e3d4a1fd29b3d868ee28475836bbcb587330ac5f69fe2dd22f75f8525ba',0,X'000000000000003E0000803E0000C03E000000000000003E0000803E0000C03E000000000000003E0000803E0000C03E000000000000003E0000803E0000C03E000000000000003E0000803E0000C03E000000000000003E0000803E0000C03E0000003F0000203F0000403F0000603F0000003F0000203F0000403F0000603F0000003F0000203F0000403F0000603F0000003F0000203F0000403F0000603F0000003F0000203F0000403F0000603F0000003F0000203F0000403F0000603F0000803F0000903F0000A03F0000B03F0000803F0000903F0000A03F0000B03F0000803F0000903F0000A03F0000B03F0000803F0000903F0000A03F0000B03F0000803F0000903F0000A03F0000B03F0000803F0000903F0000A03F0000B03F');
CREATE TABLE opyard_history (
	revision BIGINT NOT NULL, 
	name TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	kernel TEXT NOT NULL, 
	version INTEGER NOT NULL, 
	action TEXT NOT NULL, 
	author TEXT NOT NULL, 
	at TEXT NOT NULL, 
	content TEXT NOT NULL, 
	PRIMARY KEY (revision)
);
INSERT INTO "opyard_history" VALUES(1,'team.scale','op','',1,'registered','admin','2027-01-02T17:00:22Z','ec4fd41327b7cdda03994186149ec6e315a91868f3ffb79b4d2bf88a2aa770fc');
INSERT INTO "opyard_history" VALUES(2,'team.scale','op','',2,'registered','admin','2027-01-02T17:00:22Z','2326e107d260a226daed058a130a46ad3b57dc2f97824c32289d156a035016bb');
INSERT INTO "opyard_history" VALUES(3,'team.scale','op','',3,'registered','admin','2027-01-02T17:00:22Z','f4db41c3eb770c1cbb3625f99d9e3673552823d75410ed295e40c612fc294291');
INSERT INTO "opyard_history" VALUES(4,'team.layer','op','',1,'registered','admin','2027-01-02T17:00:22Z','a2cba9a8f8bdabc1c2ccdf1b755967092514bf0413f69ac73f6efd8574eed2fd');
INSERT INTO "opyard_history" VALUES(5,'3e4be8092426d00475ac96207875bcfba5ec5477282812ff1f56031cf2e09fde','request','',0,'made','admin','2027-01-02T17:00:22Z','7daed43814b633951fa277cd01695574df6e05a9cb10523f1763e842b06be0ff');
INSERT INTO "opyard_history" VALUES(6,'team.scale','op','',1,'rolled back to','admin','2027-01-02T17:00:22Z','ec4fd41327b7cdda03994186149ec6e315a91868f3ffb79b4d2bf88a2aa770fc');
INSERT INTO "opyard_history" VALUES(7,'team.scale','op','',2,'removed','admin','2027-01-02T17:00:22Z','2326e107d260a226daed058a130a46ad3b57dc2f97824c32289d156a035016bb');
INSERT INTO "opyard_history" VALUES(8,'team.dot','op','',1,'registered','admin','2027-01-02T17:00:22Z','3ff4d8f172de2091c299bdc2c384a0906cbcf93a00c148edac9485ab0654c23c');
INSERT INTO "opyard_history" VALUES(9,'team.bool','array','',1,'stored','admin','2027-01-02T17:00:22Z','56ee79a7cde4045bb1e54c440fe6f637d9c76892ec88b39078e24e9f6894e763');
INSERT INTO "opyard_history" VALUES(10,'team.int8','array','',1,'stored','admin','2027-01-02T17:00:23Z','02c801fa4d507a5189ce1db137bca75d58c411679bd0f333137e46480543fc19');
INSERT INTO "opyard_history" VALUES(11,'team.int16','array','',1,'stored','admin','2027-01-02T17:00:23Z','ffe49790e98c5f3cd065749d06ed018aca46f5cf6e8af32c535025ef5ccb2565');
INSERT INTO "opyard_history" VALUES(12,'team.int32','array','',1,'stored','admin','2027-01-02T17:00:23Z','4cc5ef1ef7e37e73cf12a6eab016dbbb910b3217332119cb6f37d3b340d96471');
INSERT INTO "opyard_history" VALUES(13,'team.int64','array','',1,'stored','admin','2027-01-02T17:00:23Z','2b92421f1f0e19a1fabc2a692a093fb2135e449aae9f7c8d84f47b0be18cc676');
INSERT INTO "opyard_history" VALUES(14,'team.uint8','array','',1,'stored','admin','2027-01-02T17:00:23Z','1c8a04fd8dbf1d8f179378598bca246908304db83d987cf13718455a3608194c');
INSERT INTO "opyard_history" VALUES(15,'team.uint16','array','',1,'stored','admin','2027-01-02T17:00:23Z','1378bf0fb413df5c01a8326cc7e3c3d46675d07f699567bd2b6425c93ffd1350');
INSERT INTO "opyard_history" VALUES(16,'team.uint32','array','',1,'stored','admin','2027-01-02T17:00:23Z','c3cdb79782e61df0d18558e4473e7695ef9040ae98357dd348d901ab1f93e38a');
INSERT INTO "opyard_history" VALUES(17,'team.uint64','array','',1,'stored','admin','2027-01-02T17:00:23Z','6a0aaa8680a724ccf6305b9d3efe795d2084c82cc8e0836d873695afe3bcb94d');
INSERT INTO "opyard_history" VALUES(18,'team.float16','array','',1,'stored','admin','2027-01-02T17:00:23Z','53fad18dd70e70126f250f15a6c85bdfd7305b711b0ac36975cf6b59c7b233af');
INSERT INTO "opyard_history" VALUES(19,'team.bfloat16','array','',1,'stored','admin','2027-01-02T17:00:23Z','c23c4c2a80853960144ed8091051cc97046b275e365da072809235a9f1211f50');
INSERT INTO "opyard_history" VALUES(20,'team.float32','array','',1,'stored','admin','2027-01-02T17:00:23Z','97d732137bdd8891f8dbe006de5633e90bcdc3c2431d1cc3cdcb949772ce934e');
INSERT INTO "opyard_history" VALUES(21,'team.float64','array','',1,'stored','admin','2027-01-02T17:00:23Z','7f3f8141a3c998c33c6e30a52d375cb1a9896dd96565568a3bad68c2822807ea');
INSERT INTO "opyard_history" VALUES(22,'team.complex64','array','',1,'stored','admin','2027-01-02T17:00:23Z','81cd56218c3a4810830a88cef25de1ce2fc3cbf62a2a120c58e7751cfbd727cb');
INSERT INTO "opyard_history" VALUES(23,'team.complex128','array','',1,'stored','admin','2027-01-02T17:00:23Z','99fc0235ea05f5ecaf70b3b176b5199f320bda152bc6f9277f31e9bee2ba7dd8');
INSERT INTO "opyard_history" VALUES(24,'team.scalar','array','',1,'stored','admin','2027-01-02T17:00:23Z','538d73df0ca354d2931f40443de05de2bc341f56c4bd485809ab63e61e426e2b');
INSERT INTO "opyard_history" VALUES(25,'team.empty','array','',1,'stored','admin','2027-01-02T17:00:23Z','7af5a9a1fd2567dd1f54490da582ee698fc421ec448229d985e1f7b59c7205b3');
INSERT INTO "opyard_history" VALUES(26,'team.dot','kernel','plain',1,'registered','admin','2027-01-02T17:00:25Z','b9a92ff3621a455fc2918f7c263aa326c6038911fbcf121e16f8c7aef8965b15');
INSERT INTO "opyard_history" VALUES(27,'team.dot','kernel','plain',2,'registered','admin','2027-01-02T17:00:26Z','cb3fc2c3dc0abbaff68880a86d443b279184855d4d1dcf7a516e5a927826cdaa');
INSERT INTO "opyard_history" VALUES(28,'92140d27a036d394ca67f55b5e2a5ca695f50ad612245e48781014e66840bdf8','request','',0,'made','admin','2027-01-02T17:00:26Z','7daed43814b633951fa277cd01695574df6e05a9cb10523f1763e842b06be0ff');
INSERT INTO "opyard_history" VALUES(29,'team.dot','kernel','plain',1,'rolled back to','admin','2027-01-02T17:00:26Z','b9a92ff3621a455fc2918f7c263aa326c6038911fbcf121e16f8c7aef8965b15');
INSERT INTO "opyard_history" VALUES(30,'team.dot','kernel','off',1,'registered','admin','2027-01-02T17:00:28Z','886a11ca3c932d9c3f5a5b0c91cb77645988fc73b477a91f4ae76a170420cc65');
INSERT INTO "opyard_history" VALUES(31,'team.dot','kernel','off',1,'disabled','admin','2027-01-02T17:00:28Z','886a11ca3c932d9c3f5a5b0c91cb77645988fc73b477a91f4ae76a170420cc65');
INSERT INTO "opyard_history" VALUES(32,'team.model','op','',1,'registered','admin','2027-01-02T17:00:28Z','72d680f814f45311ceff556f447e6479e83aed7377222ec891c1630ee0735233');
INSERT INTO "opyard_history" VALUES(33,'team.forest','op','',1,'registered','admin','2027-01-02T17:00:28Z','50d88398914df840589c43d311678e31cd9f213a03ac85367697e4fc02962e65');
INSERT INTO "opyard_history" VALUES(34,'team.draws','op','',1,'registered','admin','2027-01-02T17:00:28Z','f779294226a7a7ba9c3ff5d47f628a6c14e60a1f641273c4927bc144df982965');
INSERT INTO "opyard_history" VALUES(35,'first.ranker','op','',1,'registered','admin','2027-01-02T17:00:28Z','482785ed5f4736db2dedcb98eff66444e49fd2e057fa549d45b5a39ae019d777');
INSERT INTO "opyard_history" VALUES(36,'second.ranker','op','',1,'registered','admin','2027-01-02T17:00:28Z','3dd60ad9e6757d4286c73384fa02fc556625ca2814443776e4f2504daebf996a');
INSERT INTO "opyard_history" VALUES(37,'first.ranker','op','',1,'removed','admin','2027-01-02T17:00:28Z','482785ed5f4736db2dedcb98eff66444e49fd2e057fa549d45b5a39ae019d777');
INSERT INTO "opyard_history" VALUES(38,'ann','token','',0,'created','admin','2027-01-02T17:00:29Z','7daed43814b633951fa277cd01695574df6e05a9cb10523f1763e842b06be0ff');
INSERT INTO "opyard_history" VALUES(39,'gone','token','',0,'created','admin','2027-01-02T17:00:29Z','7daed43814b633951fa277cd01695574df6e05a9cb10523f1763e842b06be0ff');
INSERT INTO "opyard_history" VALUES(40,'reader','token','',0,'created','admin','2027-01-02T17:00:29Z','7daed43814b633951fa277cd01695574df6e05a9cb10523f1763e842b06be0ff');
INSERT INTO "opyard_history" VALUES(41,'gone','token','',0,'revoked','admin','2027-01-02T17:00:29Z','7daed43814b633951fa277cd01695574df6e05a9cb10523f1763e842b06be0ff');
CREATE TABLE opyard_records (
	name TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	kernel TEXT NOT NULL, 
	version INTEGER NOT NULL, 
	op_version INTEGER NOT NULL, 
	definition TEXT NOT NULL, 
	is_current BOOLEAN NOT NULL, 
	disabled TEXT, 
	author TEXT NOT NULL, 
	created TEXT NOT NULL, 
	revision BIGINT NOT NULL, 
	PRIMARY KEY (name, kind, kernel, version)
);
INSERT INTO "opyard_records" VALUES('team.scale','op','',1,0,'{"format": 1, "signature": null, "inputs": ["x"], "attrs": {}, "doc": "", "body": {"version": 1, "nodes": [{"name": "x0", "op": "input", "args": [], "kwargs": {}}, {"name": "n1", "op": "multiply", "args": [{"ref": "x0/out"}, 2], "kwargs": {}}, {"name": "n2", "op": "output", "args": [{"ref": "n1/out"}], "kwargs": {}}]}, "arrays": {}}',1,NULL,'admin','2027-01-02T17:00:22Z',1);
INSERT INTO "opyard_records" VALUES('team.scale','op','',3,0,'{"format": 1, "signature": null, "inputs": ["x"], "attrs": {"by": 4.0}, "doc": "", "body": {"version": 1, "nodes": [{"name": "x0", "op": "input", "args": [], "kwargs": {}}, {"name": "n1", "op": "multiply", "args": [{"ref": "x0/out"}, {"attribute": "by"}], "kwargs": {}}, {"name": "n2", "op": "output", "args": [{"ref": "n1/out"}], "kwargs": {}}]}, "arrays": {}}',0,NULL,'admin','2027-01-02T17:00:22Z',3);
INSERT INTO "opyard_records" VALUES('team.layer','op','',1,0,'{"format": 1, "signature": null, "inputs": ["x"], "attrs": {}, "doc": "Doc.", "body": {"version": 1, "nodes": [{"name": "x0", "op": "input", "args": [], "kwargs": {}}, {"name": "x1", "op": "variable", "args": [], "kwargs": {"id": "6b9a87a98fd1a1db4c9eec6d0898d5548c1dd75720b6f3afe0ba0842ed0a9bae"}}, {"name": "n2", "op": "matmul", "args": [{"ref": "x0/out"}, {"ref": "x1/out"}], "kwargs": {}}, {"name": "n3", "op": "team.scale@3", "args": [{"ref": "n2/out"}], "kwargs": {}}, {"name": "n4", "op": "slice", "args": [{"ref": "n3/out"}, ["...", [null, 2, null]]], "kwargs": {}}, {"name": "n5", "op": "output", "args": [{"ref": "n4/out"}], "kwargs": {}}]}, "arrays": {"6b9a87a98fd1a1db4c9eec6d0898d5548c1dd75720b6f3afe0ba0842ed0a9bae": {"dtype": "float32", "shape": [3, 4]}}}',1,NULL,'admin','2027-01-02T17:00:22Z',4);
INSERT INTO "opyard_records" VALUES('team.dot','op','',1,0,'{"format": 1, "signature": "(n),(n)->()", "inputs": ["a", "b"], "attrs": {}, "doc": "", "body": null, "arrays": {}}',1,NULL,'admin','2027-01-02T17:00:22Z',8);
INSERT INTO "opyard_records" VALUES('team.bool','array','',1,0,'{"format": 1, "arrays": {"6743e4cf997f632c7fd39686d638a863bc0a313a56c50251bb6e3b61a734ba21": {"dtype": "bool", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:22Z',9);
INSERT INTO "opyard_records" VALUES('team.int8','array','',1,0,'{"format": 1, "arrays": {"1df5eb09954a8d89e89a440fe7cfa34caab53d971dbf477a86006ab14759fc44": {"dtype": "int8", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',10);
INSERT INTO "opyard_records" VALUES('team.int16','array','',1,0,'{"format": 1, "arrays": {"f79d0b2c820df8c731416a2573b7231d100a803a2310010e339c9a5de4eb44e1": {"dtype": "int16", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',11);
INSERT INTO "opyard_records" VALUES('team.int32','array','',1,0,'{"format": 1, "arrays": {"89ae83578f7aad7cb77ddccfa2cfd086434ef37904322dc9aa5a8b76c114611b": {"dtype": "int32", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',12);
INSERT INTO "opyard_records" VALUES('team.int64','array','',1,0,'{"format": 1, "arrays": {"3d9467eb42707f40fabba3959c212e9e84f0d46b36360bbe5c9edb5ecfd98188": {"dtype": "int64", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',13);
INSERT INTO "opyard_records" VALUES('team.uint8','array','',1,0,'{"format": 1, "arrays": {"7a12d61c213663e976c9d852f4c2a21a13fdeaa66502a7c6aa243dd904486d57": {"dtype": "uint8", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',14);
INSERT INTO "opyard_records" VALUES('team.uint16','array','',1,0,'{"format": 1, "arrays": {"1cd739f38bcca3b5c58b202d6ae33d097109405574a8030eca5407d335c1f40a": {"dtype": "uint16", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',15);
INSERT INTO "opyard_records" VALUES('team.uint32','array','',1,0,'{"format": 1, "arrays": {"efb0ee49c1cdedf2bc92112be15e778ff05c23fcd911d7e077445d83413c3a26": {"dtype": "uint32", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',16);
INSERT INTO "opyard_records" VALUES('team.uint64','array','',1,0,'{"format": 1, "arrays": {"5dc5ec84c2d84abf00acaf358438cf813465ca4987733ebb43c2a39e58d67545": {"dtype": "uint64", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',17);
INSERT INTO "opyard_records" VALUES('team.float16','array','',1,0,'{"format": 1, "arrays": {"09389e1f98d7abd1d1f3e87ff77053575e5d24489df14f98c8f87fb684166dce": {"dtype": "float16", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',18);
INSERT INTO "opyard_records" VALUES('team.bfloat16','array','',1,0,'{"format": 1, "arrays": {"a5f379803aac5074c46d92f15b13540a71111e0803a691800bc76de0300bd691": {"dtype": "bfloat16", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',19);
INSERT INTO "opyard_records" VALUES('team.float32','array','',1,0,'{"format": 1, "arrays": {"7a84354230de4db6defc331071d11f1f990cfb65797cb931510e57067d69a435": {"dtype": "float32", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',20);
INSERT INTO "opyard_records" VALUES('team.float64','array','',1,0,'{"format": 1, "arrays": {"6328df02d5e34dc8a0d77e3982d3da5edc5653b6ac3fb425568277af8b1d17ab": {"dtype": "float64", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',21);
INSERT INTO "opyard_records" VALUES('team.complex64','array','',1,0,'{"format": 1, "arrays": {"d966efa3111a84f7e36c3b11d73af79b5d6c2fff031f877648cbb0e01facb562": {"dtype": "complex64", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',22);
INSERT INTO "opyard_records" VALUES('team.complex128','array','',1,0,'{"format": 1, "arrays": {"fe2dcb1e22055858e4166a738245a66100672f04af9d842d32c356a217b68994": {"dtype": "complex128", "shape": [2, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',23);
INSERT INTO "opyard_records" VALUES('team.scalar','array','',1,0,'{"format": 1, "arrays": {"0af6563e7a9d03a026b16eb3abf830b861822887eb03ee2c52bcc0a51991e80e": {"dtype": "float64", "shape": []}}}',1,NULL,'admin','2027-01-02T17:00:23Z',24);
INSERT INTO "opyard_records" VALUES('team.empty','array','',1,0,'{"format": 1, "arrays": {"0f512cef6a5438f2c336db9e200b6039c1042b9b9c375a81639d24ee9eef7230": {"dtype": "int16", "shape": [0, 3]}}}',1,NULL,'admin','2027-01-02T17:00:23Z',25);
INSERT INTO "opyard_records" VALUES('team.dot','kernel','plain',1,1,'{"format": 1, "code": {"source": "#include <opyard.h>\nint kernel(const Tensor *in, const Tensor *out, const Attrs *attrs, void *scratch) {\n    const in0_t *a = in[0].data, *b = in[1].data;\n    out0_t sum = 0;\n    for (int64_t i = 0; i < in[0].size; i++) sum += a[i] * b[i];\n    *(out0_t *)out[0].data = sum;\n    return 0;\n}\n", "language": "c", "scratch": "0", "grid": null, "block": "256", "shared": "0"}, "when": "dtype == ''float32''", "priority": 10, "cases": [{"inputs": ["90ff15c65b0e4ac6c224eb5ffe2891684a9cbdd2ebf50f5f3a07cedaf7d813c4", "ba2649dd09fc28d6da5ce597daf1df22cbcc44a38e3df7469460e4c48458bd23"], "attrs": {}, "expected": ["7bc8391e100b4b26fc49bd2fb1a6d80c46d52f5df6309539454e97e41afd1748"]}], "inherits": false, "measured": true, "arrays": {"7bc8391e100b4b26fc49bd2fb1a6d80c46d52f5df6309539454e97e41afd1748": {"dtype": "float32", "shape": []}, "90ff15c65b0e4ac6c224eb5ffe2891684a9cbdd2ebf50f5f3a07cedaf7d813c4": {"dtype": "float32", "shape": [3]}, "ba2649dd09fc28d6da5ce597daf1df22cbcc44a38e3df7469460e4c48458bd23": {"dtype": "float32", "shape": [3]}}}',1,NULL,'admin','2027-01-02T17:00:25Z',26);
INSERT INTO "opyard_records" VALUES('team.dot','kernel','plain',2,1,'{"format": 1, "code": {"source": "#include <opyard.h>\nint kernel(const Tensor *in, const Tensor *out, const Attrs *attrs, void *scratch) {\n    const in0_t *a = in[0].data, *b = in[1].data;\n    out0_t sum = 0;\n    for (int64_t i = 0; i < in[0].size; i++) sum += a[i] * b[i];\n    *(out0_t *)out[0].data = sum;\n    return 0;\n}\n// second\n", "language": "c", "scratch": "0", "grid": null, "block": "256", "shared": "0"}, "when": "dtype == ''float32''", "priority": 10, "cases": [{"inputs": ["90ff15c65b0e4ac6c224eb5ffe2891684a9cbdd2ebf50f5f3a07cedaf7d813c4", "ba2649dd09fc28d6da5ce597daf1df22cbcc44a38e3df7469460e4c48458bd23"], "attrs": {}, "expected": ["7bc8391e100b4b26fc49bd2fb1a6d80c46d52f5df6309539454e97e41afd1748"]}], "inherits": false, "measured": true, "arrays": {"7bc8391e100b4b26fc49bd2fb1a6d80c46d52f5df6309539454e97e41afd1748": {"dtype": "float32", "shape": []}, "90ff15c65b0e4ac6c224eb5ffe2891684a9cbdd2ebf50f5f3a07cedaf7d813c4": {"dtype": "float32", "shape": [3]}, "ba2649dd09fc28d6da5ce597daf1df22cbcc44a38e3df7469460e4c48458bd23": {"dtype": "float32", "shape": [3]}}}',0,NULL,'admin','2027-01-02T17:00:26Z',27);
INSERT INTO "opyard_records" VALUES('team.dot','kernel','off',1,1,'{"format": 1, "code": {"source": "#include <opyard.h>\nint kernel(const Tensor *in, const Tensor *out, const Attrs *attrs, void *scratch) {\n    const in0_t *a = in[0].data, *b = in[1].data;\n    out0_t sum = 0;\n    for (int64_t i = 0; i < in[0].size; i++) sum += a[i] * b[i];\n    *(out0_t *)out[0].data = sum;\n    return 0;\n}\n", "language": "c", "scratch": "0", "grid": null, "block": "256", "shared": "0"}, "when": "dtype == ''float32''", "priority": 1000, "cases": [{"inputs": ["90ff15c65b0e4ac6c224eb5ffe2891684a9cbdd2ebf50f5f3a07cedaf7d813c4", "ba2649dd09fc28d6da5ce597daf1df22cbcc44a38e3df7469460e4c48458bd23"], "attrs": {}, "expected": ["7bc8391e100b4b26fc49bd2fb1a6d80c46d52f5df6309539454e97e41afd1748"]}], "inherits": false, "arrays": {"7bc8391e100b4b26fc49bd2fb1a6d80c46d52f5df6309539454e97e41afd1748": {"dtype": "float32", "shape": []}, "90ff15c65b0e4ac6c224eb5ffe2891684a9cbdd2ebf50f5f3a07cedaf7d813c4": {"dtype": "float32", "shape": [3]}, "ba2649dd09fc28d6da5ce597daf1df22cbcc44a38e3df7469460e4c48458bd23": {"dtype": "float32", "shape": [3]}}}',1,'admin disabled it.','admin','2027-01-02T17:00:28Z',30);
INSERT INTO "opyard_records" VALUES('team.model','op','',1,0,'{"format": 1, "signature": null, "inputs": null, "attrs": {}, "doc": "An ONNX model.", "interface": {"inputs": [{"name": "x_1", "arity": "single", "header_only": false, "host_memory": false, "mutable": false, "no_grad": false, "dtype": "float32", "shape": ["n", 3], "alias": "x.1", "static": false}, {"name": "negate", "arity": "single", "header_only": false, "host_memory": false, "mutable": false, "no_grad": false, "dtype": "bool", "shape": [], "alias": null, "static": true}], "outputs": [{"name": "y", "arity": "single", "header_only": false, "host_memory": false, "mutable": false, "no_grad": false, "dtype": "float32", "shape": ["n", 24], "alias": null, "static": false}]}, "body": {"version": 1, "nodes": [{"name": "x.1", "op": "input", "args": [], "kwargs": {}}, {"name": "negate", "op": "input", "args": [], "kwargs": {}}, {"name": "w", "op": "variable", "args": [], "kwargs": {"id": "e9985e3d4a1fd29b3d868ee28475836bbcb587330ac5f69fe2dd22f75f8525ba"}}, {"name": "half", "op": "onnx.Constant", "args": [], "kwargs": {"dtype": "float32", "shape": [], "values": [0.5]}}, {"name": "MatMul", "op": "onnx.MatMul", "args": [{"ref": "x.1/out"}, {"ref": "w/out"}], "kwargs": {"opset": 13}}, {"name": "If", "op": "onnx.If", "args": [{"ref": "negate/out"}, {"ref": "MatMul/out"}, {"ref": "half/out"}], "kwargs": {"else_branch": {"graph": {"version": 1, "nodes": [{"name": "captured", "op": "input", "args": [], "kwargs": {}}, {"name": "captured:1", "op": "input", "args": [], "kwargs": {}}, {"name": "Mul", "op": "onnx.Mul", "args": [{"ref": "captured/out"}, {"ref": "captured:1/out"}], "kwargs": {"opset": 14}}, {"name": "output", "op": "output", "args": [{"ref": "Mul/out"}], "kwargs": {}}]}}, "then_branch": {"graph": {"version": 1, "nodes": [{"name": "captured", "op": "input", "args": [], "kwargs": {}}, {"name": "captured:1", "op": "input", "args": [], "kwargs": {}}, {"name": "Neg", "op": "onnx.Neg", "args": [{"ref": "captured/out"}], "kwargs": {"opset": 13}}, {"name": "output:1", "op": "output", "args": [{"ref": "Neg/out"}], "kwargs": {}}]}}, "opset": 18}}, {"name": "output:2", "op": "output", "args": [{"ref": "If/out"}], "kwargs": {}}]}, "arrays": {"e9985e3d4a1fd29b3d868ee28475836bbcb587330ac5f69fe2dd22f75f8525ba": {"dtype": "float32", "shape": [3, 24]}}}',1,NULL,'admin','2027-01-02T17:00:28Z',32);
INSERT INTO "opyard_records" VALUES('team.forest','op','',1,0,'{"format": 1, "signature": null, "inputs": null, "attrs": {}, "doc": "An ONNX model.", "interface": {"inputs": [{"name": "x", "arity": "single", "header_only": false, "host_memory": false, "mutable": false, "no_grad": false, "dtype": "float32", "shape": ["n", 3], "alias": null, "static": false}], "outputs": [{"name": "y", "arity": "single", "header_only": false, "host_memory": false, "mutable": false, "no_grad": false, "dtype": null, "shape": null, "alias": null, "static": false}]}, "body": {"version": 1, "nodes": [{"name": "x", "op": "input", "args": [], "kwargs": {}}, {"name": "constant", "op": "onnx.Constant", "args": [], "kwargs": {"dtype": "int64", "shape": [2], "values": [0, 1]}}, {"name": "constant:1", "op": "onnx.Constant", "args": [], "kwargs": {"dtype": "float32", "shape": [2], "values": [1.0, -1.0]}}, {"name": "constant:2", "op": "onnx.Constant", "args": [], "kwargs": {"dtype": "float32", "shape": [2], "values": [Infinity, -Infinity]}}, {"name": "constant:3", "op": "onnx.Constant", "args": [], "kwargs": {"dtype": "uint32", "shape": [1, 1, 1], "values": [4]}}, {"name": "constant:4", "op": "onnx.Constant", "args": [], "kwargs": {"dtype": "int64", "shape": [1], "values": [2]}}, {"name": "constant:5", "op": "onnx.Constant", "args": [], "kwargs": {"dtype": "uint32", "shape": [6], "values": [0, 5, 4, 6, 0, 10]}}, {"name": "constant:6", "op": "onnx.Constant", "args": [], "kwargs": {"dtype": "float32", "shape": [6], "values": [Infinity, -4.0, Infinity, Infinity, 1.0, Infinity]}}, {"name": "constant:7", "op": "onnx.Constant", "args": [], "kwargs": {"dtype": "float32", "shape": [6, 1], "values": [10.0, 0.0, 30.0, 20.0, 0.0, 0.0]}}, {"name": "TreeEnsembleRegressor", "op": "onnx.ai.onnx.ml.TreeEnsembleRegressor", "args": [{"ref": "x/out"}], "kwargs": {"features": {"ref": "constant/out"}, "signs": {"ref": "constant:1/out"}, "fills": {"ref": "constant:2/out"}, "roots": {"ref": "constant:3/out"}, "depths": {"ref": "constant:4/out"}, "links": {"ref": "constant:5/out"}, "thresholds": {"ref": "constant:6/out"}, "values": {"ref": "constant:7/out"}, "column_bits": 1, "least_features": 2, "aggregate_function": "SUM", "post_transform": "NONE", "trees": 1, "opset": 3}}, {"name": "output", "op": "output", "args": [{"ref": "TreeEnsembleRegressor/out"}], "kwargs": {}}]}, "arrays": {}}',1,NULL,'admin','2027-01-02T17:00:28Z',33);
INSERT INTO "opyard_records" VALUES('team.draws','op','',1,0,'{"format": 2, "signature": null, "inputs": ["seed"], "attrs": {}, "doc": "", "counts_streams": true, "body": {"version": 1, "nodes": [{"name": "x0", "op": "input", "args": [], "kwargs": {}}, {"name": "n1", "op": "random_uniform", "args": [{"ref": "x0/out"}, 3], "kwargs": {}}, {"name": "n2", "op": "random_uniform", "args": [{"ref": "x0/out"}, 3], "kwargs": {}}, {"name": "n3", "op": "output", "args": [{"ref": "n1/out"}], "kwargs": {}}, {"name": "n4", "op": "output", "args": [{"ref": "n2/out"}], "kwargs": {}}]}, "arrays": {}}',1,NULL,'admin','2027-01-02T17:00:28Z',34);
INSERT INTO "opyard_records" VALUES('second.ranker','op','',1,0,'{"format": 1, "signature": null, "inputs": ["x"], "attrs": {}, "doc": "", "body": {"version": 1, "nodes": [{"name": "x0", "op": "input", "args": [], "kwargs": {}}, {"name": "n1", "op": "negative", "args": [{"ref": "x0/out"}], "kwargs": {}}, {"name": "n2", "op": "output", "args": [{"ref": "n1/out"}], "kwargs": {}}]}, "arrays": {}}',1,NULL,'admin','2027-01-02T17:00:28Z',36);
CREATE TABLE opyard_schema (
	version_num VARCHAR(32) NOT NULL, 
	PRIMARY KEY (version_num)
);
INSERT INTO "opyard_schema" VALUES('0002');
CREATE TABLE opyard_state (
	revision BIGINT NOT NULL
);
INSERT INTO "opyard_state" VALUES(41);
CREATE TABLE opyard_tokens (
	digest TEXT NOT NULL, 
	name TEXT NOT NULL, 
	scopes TEXT NOT NULL, 
	namespaces TEXT, 
	author TEXT NOT NULL, 
	created TEXT NOT NULL, 
	revoked TEXT, 
	read_namespaces TEXT, 
	PRIMARY KEY (digest)
);
INSERT INTO "opyard_tokens" VALUES('1082ed0f598bcb8f09b3e40be8adf0a2e25f8df4fa76fbc509694392bf6784ae','ann','run write','team','admin','2027-01-02T17:00:29Z',NULL,NULL);
INSERT INTO "opyard_tokens" VALUES('ffe22b0619d4ef1f57766299619a82540fadb071f3ed212f9a463a39aa52953b','gone','run write','team','admin','2027-01-02T17:00:29Z','2027-01-02T17:00:29Z',NULL);
INSERT INTO "opyard_tokens" VALUES('0bc8e8b41cc0e62caefa2a70bb07e620a0a1f1ab16e5b258edbc66c0bb5884c2','reader','read run','second','admin','2027-01-02T17:00:29Z',NULL,'second');
CREATE TABLE opyard_uses (
	revision BIGINT NOT NULL, 
	digest TEXT NOT NULL, 
	PRIMARY KEY (revision, digest)
);
INSERT INTO "opyard_uses" VALUES(4,'6b9a87a98fd1a1db4c9eec6d0898d5548c1dd75720b6f3afe0ba0842ed0a9bae');
INSERT INTO "opyard_uses" VALUES(9,'6743e4cf997f632c7fd39686d638a863bc0a313a56c50251bb6e3b61a734ba21');
INSERT INTO "opyard_uses" VALUES(10,'1df5eb09954a8d89e89a440fe7cfa34caab53d971dbf477a86006ab14759fc44');
INSERT INTO "opyard_uses" VALUES(11,'f79d0b2c820df8c731416a2573b7231d100a803a2310010e339c9a5de4eb44e1');
INSERT INTO "opyard_uses" VALUES(12,'89ae83578f7aad7cb77ddccfa2cfd086434ef37904322dc9aa5a8b76c114611b');
INSERT INTO "opyard_uses" VALUES(13,'3d9467eb42707f40fabba3959c212e9e84f0d46b36360bbe5c9edb5ecfd98188');
INSERT INTO "opyard_uses" VALUES(14,'7a12d61c213663e976c9d852f4c2a21a13fdeaa66502a7c6aa243dd904486d57');
INSERT INTO "opyard_uses" VALUES(15,'1cd739f38bcca3b5c58b202d6ae33d097109405574a8030eca5407d335c1f40a');
INSERT INTO "opyard_uses" VALUES(16,'efb0ee49c1cdedf2bc92112be15e778ff05c23fcd911d7e077445d83413c3a26');
INSERT INTO "opyard_uses" VALUES(17,'5dc5ec84c2d84abf00acaf358438cf813465ca4987733ebb43c2a39e58d67545');
INSERT INTO "opyard_uses" VALUES(18,'09389e1f98d7abd1d1f3e87ff77053575e5d24489df14f98c8f87fb684166dce');
INSERT INTO "opyard_uses" VALUES(19,'a5f379803aac5074c46d92f15b13540a71111e0803a691800bc76de0300bd691');
INSERT INTO "opyard_uses" VALUES(20,'7a84354230de4db6defc331071d11f1f990cfb65797cb931510e57067d69a435');
INSERT INTO "opyard_uses" VALUES(21,'6328df02d5e34dc8a0d77e3982d3da5edc5653b6ac3fb425568277af8b1d17ab');
INSERT INTO "opyard_uses" VALUES(22,'d966efa3111a84f7e36c3b11d73af79b5d6c2fff031f877648cbb0e01facb562');
INSERT INTO "opyard_uses" VALUES(23,'fe2dcb1e22055858e4166a738245a66100672f04af9d842d32c356a217b68994');
INSERT INTO "opyard_uses" VALUES(24,'0af6563e7a9d03a026b16eb3abf830b861822887eb03ee2c52bcc0a51991e80e');
INSERT INTO "opyard_uses" VALUES(25,'0f512cef6a5438f2c336db9e200b6039c1042b9b9c375a81639d24ee9eef7230');
INSERT INTO "opyard_uses" VALUES(26,'90ff15c65b0e4ac6c224eb5ffe2891684a9cbdd2ebf50f5f3a07cedaf7d813c4');
INSERT INTO "opyard_uses" VALUES(26,'ba2649dd09fc28d6da5ce597daf1df22cbcc44a38e3df7469460e4c48458bd23');
INSERT INTO "opyard_uses" VALUES(26,'7bc8391e100b4b26fc49bd2fb1a6d80c46d52f5df6309539454e97e41afd1748');
INSERT INTO "opyard_uses" VALUES(27,'90ff15c65b0e4ac6c224eb5ffe2891684a9cbdd2ebf50f5f3a07cedaf7d813c4');
INSERT INTO "opyard_uses" VALUES(27,'ba2649dd09fc28d6da5ce597daf1df22cbcc44a38e3df7469460e4c48458bd23');
INSERT INTO "opyard_uses" VALUES(27,'7bc8391e100b4b26fc49bd2fb1a6d80c46d52f5df6309539454e97e41afd1748');
INSERT INTO "opyard_uses" VALUES(30,'90ff15c65b0e4ac6c224eb5ffe2891684a9cbdd2ebf50f5f3a07cedaf7d813c4');
INSERT INTO "opyard_uses" VALUES(30,'ba2649dd09fc28d6da5ce597daf1df22cbcc44a38e3df7469460e4c48458bd23');
INSERT INTO "opyard_uses" VALUES(30,'7bc8391e100b4b26fc49bd2fb1a6d80c46d52f5df6309539454e97e41afd1748');
INSERT INTO "opyard_uses" VALUES(32,'e9985e3d4a1fd29b3d868ee28475836bbcb587330ac5f69fe2dd22f75f8525ba');
CREATE INDEX ix_opyard_history_name ON opyard_history (name);
CREATE INDEX ix_opyard_uses_digest ON opyard_uses (digest);
COMMIT;
